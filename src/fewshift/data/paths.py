"""Resolving the paths in a label file to image files."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from urllib.parse import unquote

from fewshift.data.directories import is_system_name, parse_split_name
from fewshift.data.formats import get_format_by_extension
from fewshift.data.names import casefold_name
from fewshift.data.readers.label_studio import list_path_spellings
from fewshift.data.tables import make_encoding_error
from fewshift.utils.csv_cells import is_utf8
from fewshift.utils.errors import InputError, format_list

_ABSOLUTE = re.compile(r"([a-z]:)?[\\/]", re.I)
_SEARCH_DEPTH = 3
_MAX_SAMPLE_SIZE = 200  # of the names that select a base directory


class PathResolver:
    """Resolves all paths of one table against one base directory.

    A base is selected by a majority of the names, so that deleting an image cannot move the other
    labels to another directory that has the same file names.
    """

    def __init__(
        self, origin: str, bases: Sequence[str], root: str | None, scope: Sequence[str] = ()
    ) -> None:
        """`bases` are in order of preference. A `scope` limits the search for bare names."""
        self._origin, self._bases, self._root, self._scope = origin, bases, root, scope
        self._base, self._names = bases[0], list[str]()  # selected by `resolve_all`
        self._entries: dict[str, dict[str, list[str]]] = {}

    def resolve_all(self, typed: list[str], search: bool) -> list[str | None]:
        """Return each file, or None. With `search`, bare names may be in a subdirectory."""
        self._base, self._names = self._select_base(list_path_spellings(typed), search)
        paths = [self._find_file(self._base, name) for name in self._names]
        missing = [index for index, path in enumerate(paths) if not path]
        moved = self._find_under_root([self.get_expected_path(index) for index in missing])
        for index, path in zip(missing, moved, strict=True):
            paths[index] = path
        return paths

    def get_expected_path(self, index: int) -> str:
        name = _to_forward_slashes(self._names[index])
        return name if _ABSOLUTE.match(name) else os.path.abspath(os.path.join(self._base, name))

    def make_missing_error(self, index: int, line: int) -> InputError:
        name, path = self._names[index], self.get_expected_path(index)
        if not is_utf8(name):
            return make_encoding_error(self._origin)
        location, (directory, file_name) = f"{self._origin}, line {line}", os.path.split(path)
        if len(matches := self._list_entries(directory).get(casefold_name(file_name), [])) > 1:
            return InputError(f"{location}: {name} could be {' or '.join(sorted(matches))}.")
        if _ABSOLUTE.match(name):
            remedy = "If the images have moved, give their new directory as --root."
        else:
            remedy = f"Relative paths start at {self._base}; --root changes that."
            if not os.path.isdir(directory):
                remedy += f" If {directory} has moved, give its new path as --root."
        return InputError(f"{location}: there is no file {path}. {remedy}")

    def _select_base(self, spellings: list[list[str]], search: bool) -> tuple[str, list[str]]:
        for names in spellings:
            for base in self._bases:
                if self._measure_match(base, names) > 0.5:
                    return base, names
        for names in spellings if search else ():
            is_bare = not any(re.search(r"[\\/]", name) for name in names)
            if is_bare and (directory := self._search_directories(names)):
                return directory, names
        candidates = [(base, names) for names in reversed(spellings) for base in self._bases]
        return max(candidates, key=lambda candidate: self._measure_match(*candidate))

    def _measure_match(self, base: str, names: list[str]) -> float:
        """Return the proportion of the relative `names` that exist under `base`."""
        sample = names[:: 1 + len(names) // _MAX_SAMPLE_SIZE]
        sample = [name for name in sample if not _ABSOLUTE.match(name)] or sample
        return sum(bool(self._find_file(base, name)) for name in sample) / max(1, len(sample))

    def _search_directories(self, names: list[str]) -> str | None:
        """Kaggle's `train.csv`, for example, has the bare names of files in `train/`."""
        top = self._bases[0]
        named = [d for parent in self._scope for d in (parent, *_list_subdirectories(parent))]
        directories = dict.fromkeys([*_list_subdirectories(top), *named])
        matches = [path for path in directories if self._measure_match(path, names) > 0.5]
        if split := parse_split_name(PurePath(self._origin).stem):
            splits = {
                path: set(map(parse_split_name, os.path.relpath(path, top).split(os.sep)))
                for path in matches
            }
            if same_split := [path for path in matches if split in splits[path]]:
                return self._require_one(same_split)
            matches = [path for path in matches if splits[path] == {None}]
        if self._scope and matches:
            allowed = [path for path in matches if path in named or self._is_under_root(path)]
            if not allowed:
                raise InputError(
                    f"The file names in {self._origin} are in {format_list(matches)}, which no "
                    "option names. If those are the labelled images, give the directory as --root."
                )
            matches = [path for path in allowed if path in named] or allowed
        return self._require_one(matches) if matches else None

    def _is_under_root(self, path: str) -> bool:
        return bool(self._root) and PurePath(path).is_relative_to(self._root or "")

    def _require_one(self, directories: list[str]) -> str:
        if len(directories) > 1:
            raise InputError(
                f"{self._origin} could mean the images in {format_list(directories)}. "
                "Give the right directory as --root."
            )
        return directories[0]

    def _find_under_root(self, paths: list[str]) -> list[str | None]:
        """Replace a common prefix of `paths` by `--root`, if their directories no longer exist."""
        paths = list(map(_to_forward_slashes, paths))
        if self._root and not any(map(os.path.isdir, set(map(os.path.dirname, paths)))):
            for separator in re.finditer("/", os.path.commonprefix(paths)):  # noqa: RUF071
                names = [path[separator.end() :] for path in paths]
                if self._measure_match(self._root, names) > 0.5:
                    return [self._find_file(self._root, name) for name in names]
        return [None] * len(paths)

    def _find_file(self, base: str, name: str) -> str | None:
        if os.path.isfile(path := os.path.abspath(os.path.join(base, name))):
            return path
        # fewshift percent-encodes invalid bytes, and Label Studio percent-encodes spaces.
        for decoded in dict.fromkeys([name, unquote(name, errors="surrogateescape")]):
            for spelling in dict.fromkeys([decoded, _to_forward_slashes(decoded)]):
                if match := self._match_spelling(os.path.abspath(os.path.join(base, spelling))):
                    return match
        return None

    def _match_spelling(self, path: str) -> str | None:
        """Allow for letter case, Unicode normalization and a missing extension."""
        if not os.path.isfile(path):
            prefix, *names = PurePath(path).parts
            for name in names:
                if not os.path.exists(os.path.join(prefix, name)):
                    matches = self._list_entries(prefix).get(casefold_name(name), [])
                    if len(matches) != 1:
                        return None
                    name = matches[0]
                prefix = os.path.join(prefix, name)
            path = prefix
        return path if os.path.isfile(path) else None

    def _list_entries(self, directory: str) -> dict[str, list[str]]:
        """Return the entries by case-folded name, and images by their stem too."""
        if directory not in self._entries:
            entries = self._entries.setdefault(directory, defaultdict(list))
            for name in _list_names(directory):
                entries[casefold_name(name)].append(name)
                if get_format_by_extension(name):
                    entries[casefold_name(os.path.splitext(name)[0])].append(name)
        return self._entries[directory]


def _to_forward_slashes(name: str) -> str:
    return name.replace("\\", "/")


def _list_names(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except (OSError, ValueError):
        return []


def _list_subdirectories(directory: str, depth: int = _SEARCH_DEPTH) -> list[str]:
    names = (name for name in sorted(_list_names(directory)) if not is_system_name(name))
    paths = (os.path.join(directory, name) for name in names if not get_format_by_extension(name))
    children = list(filter(os.path.isdir, paths))
    deeper = (_list_subdirectories(child, depth - 1) for child in children if depth > 1)
    return children + [path for descendants in deeper for path in descendants]
