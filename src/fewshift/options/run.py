"""Options for a run's output, checkpoints and logging. They do not affect the trained model."""

from typing import Self

from pydantic import model_validator

from fewshift.options.fields import OptionGroup, UserPath, define_option


class RunOptions(OptionGroup):
    out: UserPath | None = define_option(
        None, "Run", "DIR", "The directory for the model and its results."
    )
    config: UserPath | None = define_option(
        None, "Run", "FILE.toml", "A file of these same options."
    )
    resume: bool = define_option(False, "Run", "", "Go on from the last checkpoint in --out.")
    overwrite: bool = define_option(False, "Run", "", "Replace the run in --out.")
    thumbnails: bool = define_option(True, "Run", "", "Show some of your pictures in the report.")
    heatmaps: bool = define_option(False, "Run", "", "Add heat maps to the report's mistakes.")
    tensorboard: UserPath | None = define_option(
        None, "Run", "DIR", "Log training for TensorBoard."
    )
    quiet: bool = define_option(False, "Run", "", "Show no progress.")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.resume and not self.out:
            raise ValueError("--resume needs --out, the run directory.")
        return self
