"""Options that specify the input image sets and how they are read."""

from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, model_validator

from fewshift.options.fields import (
    ImageSource,
    ImageSources,
    Name,
    OptionGroup,
    UserPath,
    define_option,
    to_list,
    to_mapping,
)

Role = Literal["source", "labeled", "unlabeled", "validation", "test"]
ROLES: tuple[Role, ...] = get_args(Role)
IMAGE_OPTIONS = (*ROLES, "compare", "old_predictions")


class ReadingOptions(OptionGroup):
    """Options shared by every command that reads images."""

    root: UserPath | None = define_option(
        None,
        "Reading",
        "DIR",
        "Where relative paths in files start. Default: each file's directory.",
    )
    path_column: Name | None = define_option(None, "Reading", "NAME", "A table's column of paths.")
    label_column: Name | None = define_option(
        None, "Reading", "NAME", "A table's column of labels."
    )
    group_column: Name | None = define_option(
        None, "Reading", "NAME", "A table's column of groups."
    )
    black_level: float | None = define_option(
        None, "Reading", "X", "Black in 16-bit and float images."
    )
    white_level: float | None = define_option(
        None, "Reading", "X", "White in 16-bit and float images."
    )

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if self.white_level is not None and self.white_level <= (self.black_level or 0):
            raise ValueError(
                f"--white-level should be above black level {self.black_level or 0:g}; "
                f"got {self.white_level:g}."
            )
        return self


class InputOptions(ReadingOptions):
    source: ImageSources = define_option(
        [], "Images", "IMAGES", "Labelled source images, or a run. Repeat for more domains."
    )
    parent: UserPath | None = define_option(
        None, "Images", "DIR", "A run whose stored images and labels are used too, as in `update`."
    )
    labeled: ImageSources = define_option(
        [], "Images", "IMAGES", "Labelled target images. Repeat for more."
    )
    unlabeled: ImageSources = define_option(
        [], "Images", "IMAGES", "Unlabelled target images. Repeat for more."
    )
    validation: ImageSources = define_option(
        [], "Images", "IMAGES", "Labelled target images that select the checkpoint. Repeatable."
    )
    test: ImageSources = define_option(
        [], "Images", "IMAGES", "Labelled target images that are only scored. Repeatable."
    )
    compare: ImageSource | None = define_option(
        None, "Images", "RUN|FILE.csv", "Another run, or a model's labels for the --test images."
    )
    old_predictions: ImageSource | None = define_option(
        None, "Images", "FILE.csv", "An earlier model's labels for target images, taken as noisy."
    )
    new_class: Annotated[list[Name], BeforeValidator(to_list)] = define_option(
        [], "Images", "NAME", "A class that only the target has. Repeat for more."
    )
    rename: Annotated[dict[Name, Name], BeforeValidator(to_mapping)] = define_option(
        {}, "Images", "OLD=NEW", "Rename a class in every set, or merge two. Repeat for more."
    )
    source_per_class: int | None = define_option(
        None, "Images", "N", "The most source images of a class. Default: as many as help.", ge=1
    )
    max_stored: int = define_option(
        5000,
        "Images",
        "N",
        "The most unlabelled images whose features are kept for `update`.",
        ge=0,
    )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not (self.source or self.labeled or self.old_predictions or self.parent):
            raise ValueError(
                "--source is required, unless --labeled or --old-predictions is given."
            )
        if self.compare and not (self.test or self.parent):
            raise ValueError("--compare needs --test, the images on which to compare.")
        return self

    def get_sources(self, name: str) -> list[ImageSource]:
        """Return the values of one of `IMAGE_OPTIONS`."""
        return to_list(getattr(self, name))
