// JSON values in localStorage. They stay in memory if it is unavailable or its quota is exceeded.

export function createStorage(prefix) {
  const fallback = new Map();
  return {
    read(name) {
      try {
        return fallback.has(name) ? fallback.get(name) : JSON.parse(localStorage.getItem(`${prefix}/${name}`));
      } catch {
        return null;
      }
    },
    write(name, value) {
      try {
        if (value === null) localStorage.removeItem(`${prefix}/${name}`);
        else localStorage.setItem(`${prefix}/${name}`, JSON.stringify(value));
        fallback.delete(name);
      } catch {
        fallback.set(name, value);
      }
    },
  };
}
