"""Listing the images in a directory tree."""

import os
import re
from collections.abc import Iterator

from fewshift.data.findings import Finding
from fewshift.data.formats import get_format_by_extension, is_image
from fewshift.data.rows import Listing, Row
from fewshift.utils.errors import InputError, format_count, format_list

# Entries that operating systems, archivers and network drives create.
_SYSTEM_NAME = re.compile(
    r"\..*|__macosx|__pycache__|thumbs\.db|desktop\.ini|lost\+found|found\.\d{3}"
    r"|[#@$~_](recycle(\.bin)?|snapshots?|recently-snapshot|eadir|__thumb|tmp|sharebin|transcode)"
    r"|recycler|system volume information|network trash folder|temporary items",
    re.I | re.S,
)
_SPLIT_NAME = re.compile(
    r"(?:\w+_)?(train|test|val|dev|eval|unlabel)(?:ing|id|idation|l?ed)?"
    r"(?:[_ -]?(?:set|data|images|split|\d+))?",
    re.I,
)


def list_directory(directory: str, labeled: bool) -> Listing:
    """List the images at any depth. With `labeled`, the top-level subdirectory is the class."""
    rows, other_files, visited = [], [], set()
    for path, real_path, top_directory in walk_files(directory):
        row = Row(path, top_directory if labeled else "")
        if not is_image(path):
            other_files.append(path)
        elif labeled and not top_directory:
            raise InputError(
                f"{path} is in no class directory. Labelled images go in one subdirectory per "
                "class, or in a CSV file with the columns path and label."
            )
        elif (real_path, row.label) not in visited:  # a symbolic link is not a second image
            visited.add((real_path, row.label))
            rows.append(row)
    _reject_split_directories(directory, {row.label for row in rows})
    raw_files = _find_paired_raw_files(rows)
    reasons = {
        "as not being images": other_files,
        "of camera raw, which is not supported, for the image of the same name": sorted(raw_files),
    }
    findings = [
        Finding(
            "passed_over", f"{directory}: passed over {format_count(len(p), 'file')} {reason}", p
        )
        for reason, p in reasons.items()
        if p
    ]
    return Listing(directory, [row for row in rows if row.path not in raw_files], findings)


def parse_split_name(name: str) -> str | None:
    """Return the dataset split that a file or directory is named after: train_images is train."""
    match = _SPLIT_NAME.fullmatch(name)
    return match[1].lower() if match else None


def is_system_name(name: str) -> bool:
    return bool(_SYSTEM_NAME.fullmatch(name))


def _reject_split_directories(directory: str, names: set[str]) -> None:
    splits = {name: split for name in names if (split := parse_split_name(name))}
    if len(set(splits.values())) > 1:
        ordered = sorted(splits, key=lambda name: (splits[name] != "train", name))
        raise InputError(
            f"{directory} holds {format_list(ordered)}, which look like the splits of a dataset "
            f"and not like classes. Give one of them, such as {os.path.join(directory, ordered[0])}"
            ". If they are classes, list the images in a CSV file."
        )


def _find_paired_raw_files(rows: list[Row]) -> set[str]:
    """Cameras save each exposure both as a raw file and as a JPEG file."""
    raw = {row.path for row in rows if get_format_by_extension(row.path) == "camera raw"}
    stems = {os.path.splitext(row.path)[0] for row in rows if raw and row.path not in raw}
    return {path for path in raw if os.path.splitext(path)[0] in stems}


def walk_files(
    directory: str, ancestors: tuple[str, ...] = (), top_directory: str = ""
) -> Iterator[tuple[str, str, str]]:
    """Yield (path, real path, top-level directory). The real `ancestors` detect link cycles."""
    ancestors = ancestors or (os.path.realpath(directory),)
    try:
        children = sorted(os.scandir(directory), key=lambda child: child.name)
    except OSError as error:
        raise InputError(f"Cannot list {directory}: {error.strerror}.") from error
    for child in children:
        if is_system_name(child.name):
            continue
        if child.is_symlink():
            real_path = os.path.realpath(child.path)
        else:
            real_path = os.path.join(ancestors[-1], child.name)
        if not os.path.isdir(child.path):
            yield child.path, real_path, top_directory
        elif not any(_is_ancestor(real_path, ancestor) for ancestor in ancestors):
            yield from walk_files(child.path, (*ancestors, real_path), top_directory or child.name)


def _is_ancestor(outer: str, inner: str) -> bool:
    return os.path.join(inner, "").startswith(os.path.join(outer, ""))
