// DOM and text helpers for every labelling page. The label "" marks a skipped image ("cannot tell").

export const NONE = "(none)";

export const getById = (id) => document.getElementById(id);
export const formatNumber = (count) => count.toLocaleString("en");
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatLabel = (label) => (label === "" ? "cannot tell" : (label ?? ""));

export function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function showNotice(message) {
  Object.assign(getById("notice"), { textContent: message, hidden: !message });
}

export function showSaveStatus(text, state) {
  Object.assign(getById("saved"), { textContent: text, className: state });
}
