"""Load a method class by its name in `METHODS`, or from a user's file or module."""

import importlib.util
import inspect
import sys
import zlib
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType

from fewshift.methods.base import Method
from fewshift.options.presets import METHODS
from fewshift.utils.errors import InputError, suggest_spelling


def load_method_class(method: str | type) -> type[Method]:
    """Return the class for `method`: a name, `FILE.py:Class`, `module:Class` or a class."""
    method_class = (
        method if isinstance(method, type) else _resolve_reference(METHODS.get(method, method))
    )
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise InputError(f"--method {method} is not a subclass of fewshift.methods.Method.")
    if inspect.isabstract(method_class):
        raise InputError(f"--method {method} does not define `iterate`.")
    return method_class


def _resolve_reference(reference: str) -> object:
    module_path, _, name = reference.rpartition(":")
    try:
        if module_path.endswith(".py"):
            file = Path(module_path).expanduser().resolve()
            module = _import_file(file, file.read_bytes())
        else:
            module = resolve_name(module_path)
    except (ImportError, OSError, SyntaxError, ValueError) as error:
        raise InputError(f"--method {reference}: cannot load {module_path}: {error}") from error
    if not hasattr(module, name):
        raise InputError(
            f"--method: {module_path} has no class {name!r}.{suggest_spelling(name, vars(module))}"
        )
    return getattr(module, name)


@cache
def _import_file(file: Path, source: bytes) -> ModuleType:
    """Execute `source` as a module, with the directory of `file` on `sys.path`.

    The cache key includes `source`, so an edited file is executed again.
    """
    name = f"{file.stem}_{zlib.crc32(bytes(file) + source):x}".replace(".", "_")
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.parent))
    try:
        # Bypass the loader: its bytecode cache can miss an edit made within the same second.
        exec(compile(source, file, "exec"), vars(module))
    finally:
        sys.path.remove(str(file.parent))
    return module
