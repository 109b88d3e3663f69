"""Hash the source files of a custom method, so that edits invalidate its stored runs."""

import hashlib
import re
import sys
import sysconfig
from pathlib import Path

from fewshift.utils.errors import InputError

_LIBRARY_DIRECTORIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_IMPORT_PATTERN = re.compile(r"^\s*(?:from\s+\.*([\w.]*)\s+)?import\s+(\([^)]*|.*)", re.M)
_SOURCE_ATTRIBUTE = "__fewshift_source__"


def hash_user_code(method: type) -> str | None:
    """Return a hash of the source files of `method`.

    Returns "" for a built-in method, and None for a class without a file, as in a notebook.
    """
    if not _find_module_file(method.__module__):
        return None
    sources = record_user_sources(method)
    for file, source in sources.items():
        if source != file.read_bytes():
            raise InputError(
                f"{file} has changed since Python imported it. Restart Python or reload it."
            )
    return hashlib.sha256(b"\0".join(sorted(sources.values()))).hexdigest()[:16] if sources else ""


def record_user_sources(method: type) -> dict[Path, bytes]:
    """Return the import-time source of the files that define `method`, and of their imports."""
    package, sources = method.__module__.partition(".")[0], {}
    pending = [(base.__module__, _find_module_file(base.__module__)) for base in method.__mro__]
    while pending:
        name, file = pending.pop()
        if not file or file in sources or file.is_relative_to(_PACKAGE_DIRECTORY):
            continue
        if name.partition(".")[0] != package and any(
            map(file.is_relative_to, _LIBRARY_DIRECTORIES)
        ):
            continue
        # Cache the source on the module spec: later edits keep it, and a reload replaces the spec.
        module = sys.modules.get(name)
        attributes = vars(module.__spec__ or module) if module else {}
        sources[file] = attributes.setdefault(_SOURCE_ATTRIBUTE, file.read_bytes())
        pending += [
            (imported_name, _find_module_file(imported_name, file))
            for imported_name in _parse_imported_names(name, sources[file])
        ]
    return sources


def _parse_imported_names(module: str, source: bytes) -> set[str]:
    """Return every module name that the imports in `source` could refer to. Most do not exist."""
    parts, names = module.split("."), set()
    for parent, imported in _IMPORT_PATTERN.findall(source.decode(errors="replace")):
        children = re.findall(r"[\w.]+", imported)
        names |= {parent, *(f"{parent}.{child}" if parent else child for child in children)}
    return {".".join([*parts[:depth], name]) for name in names for depth in range(len(parts) + 1)}


def _find_module_file(module: str, importing_file: Path | None = None) -> Path | None:
    """Return the `.py` file of `module`, or None.

    A module that is not yet loaded (a lazy import) is looked up as a sibling of `importing_file`.
    """
    loaded_path = getattr(sys.modules.get(module), "__file__", None)
    file = (
        Path(loaded_path)
        if loaded_path
        else importing_file and importing_file.with_name(f"{module or '_'}.py")
    )
    return file if file and file.suffix == ".py" and file.is_file() else None
