"""Write a file for each image into one directory per predicted class."""

import re
from collections.abc import Callable
from itertools import count
from pathlib import Path

from fewshift.utils.errors import InputError
from fewshift.utils.files import translate_write_errors

# Characters that some file systems reject or hide, plus `%`, which keeps the escaping injective.
_UNSAFE_CHARACTER = re.compile(r'[\\/:*?"<>|%\x00-\x1f]|^\.|[. ]$')


class ClassDirectoryWriter:
    """Never overwrites. `output_directory`, the value of `flag`, must be empty or not exist."""

    def __init__(self, output_directory: Path, input_path: Path, flag: str) -> None:
        if output_directory.exists() and (
            not output_directory.is_dir() or any(output_directory.iterdir())
        ):
            raise InputError(
                f"{flag} {output_directory} exists and is not empty. Choose another directory."
            )
        if output_directory.resolve().is_relative_to(input_path.resolve()):
            raise InputError(
                f"{flag} {output_directory} is inside the input directory {input_path}, "
                "so the copies would be read as input images."
            )
        self._output_directory = output_directory
        self._suffix_counters: dict[Path, count[int]] = {}

    def write_file(self, label: str, file_name: str, write: Callable[[Path], object]) -> None:
        """Call `write` with an unused path in the directory of `label`."""
        class_name = _UNSAFE_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", label)
        destination = preferred_path = self._output_directory / class_name / file_name
        with translate_write_errors(preferred_path):
            while destination.exists():
                suffix = next(self._suffix_counters.setdefault(preferred_path, count(2)))
                destination = preferred_path.with_stem(f"{preferred_path.stem}-{suffix}")
            destination.parent.mkdir(parents=True, exist_ok=True)
            write(destination)
