"""Listing the images of an IMAGES argument, for every command."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fewshift.data.columns import Columns
from fewshift.data.digests import ImageIndex
from fewshift.data.directories import list_directory
from fewshift.data.findings import raise_if_fatal, report_findings
from fewshift.data.formats import is_image
from fewshift.data.label_files import LabelFileReader
from fewshift.data.rows import Listing, Row
from fewshift.options.fields import ImageSource, to_image_source
from fewshift.options.frames import InMemoryTable
from fewshift.options.inputs import ReadingOptions
from fewshift.utils.errors import InputError
from fewshift.utils.files import PathLike


@dataclass(frozen=True)
class Lister:
    root: PathLike | None = None
    columns: Columns = Columns()  # noqa: RUF009
    inputs: Sequence[ImageSource | str] = ()  # where to find a labelled image that has moved
    directory_aliases: Mapping[str, str] = field(default_factory=dict)  # see `LabelFileReader`
    stored_paths: Mapping[str, str] = field(default_factory=dict)  # see `LabelFileReader`

    @classmethod
    def from_options(
        cls, options: ReadingOptions, inputs: Sequence[ImageSource | str] = ()
    ) -> "Lister":
        columns = Columns(options.path_column, options.label_column, options.group_column)
        return cls(options.root, columns, inputs)

    @cached_property
    def reader(self) -> LabelFileReader:
        root = to_absolute_path(self.root) if self.root else None
        index = self.index_images(self.inputs)
        return LabelFileReader(self.columns, root, index, self.directory_aliases, self.stored_paths)

    def index_images(self, sources: Sequence[ImageSource | str]) -> ImageIndex:
        def list_paths() -> Iterator[str]:
            for source in sources:
                with suppress(InputError):  # it is reported when it is read as an input
                    yield from self.read(source, labeled=False).paths

        return ImageIndex(list_paths)

    def read(self, images: Any, *, labeled: bool, scope: Sequence[ImageSource] = ()) -> Listing:
        """List a directory, a table, a data frame, a split list or a single image.

        The directories in `scope`, if any, are the only ones searched for a table's bare names.
        """
        try:
            source = to_image_source(images)
        except ValueError as error:
            raise InputError(f"IMAGES {error}; got {images!r}.") from None
        named = (to_absolute_path(s) for s in scope if not isinstance(s, InMemoryTable))
        reader = replace(self.reader, scope=list(filter(os.path.isdir, named)))
        if isinstance(source, InMemoryTable):
            listing = reader.read_listing(source, labeled)
        elif os.path.isdir(path := to_absolute_path(source)):
            listing = list_directory(path, labeled)
        elif not os.path.exists(path):
            raise InputError(f"{source} does not exist.")
        elif not is_image(path):
            listing = reader.read_listing(path, labeled)
        elif labeled:
            raise InputError(f"{source} is one image. Labels need class directories or a table.")
        else:
            listing = Listing(path, [Row(path)])
        raise_if_fatal(listing.findings)
        if not listing.rows:
            raise InputError(" ".join([f"{source} holds no images.", *map(str, listing.findings)]))
        return replace(listing, origin=str(source))

    def read_rows(self, images: Any, *, labeled: bool) -> list[Row]:
        """For a command that has only this list. It reports the listing's findings."""
        listing = self.read(images, labeled=labeled)
        self.columns.require_present([listing.header])
        report_findings(listing.findings)
        return listing.rows


def to_absolute_path(path: PathLike) -> str:
    return os.path.abspath(os.path.expanduser(path))
