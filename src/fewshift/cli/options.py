"""Turning the options' fields into flags, so that no option is declared twice."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fewshift.options.fields import format_flag
from fewshift.options.settings import FIELDS, REPEATABLE_OPTIONS
from fewshift.utils.errors import InputError

Command = Callable[..., None]
Directory = Annotated[Path, typer.Argument(metavar="DIR", help="The directory that fit wrote.")]
Images = Annotated[str, typer.Argument(metavar="IMAGES", help="A directory, table or split list.")]
Device = Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")]
Precision = Annotated[str, typer.Option(metavar="P", help="auto, float32, bfloat16 or int8.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class StrictCommand(TyperCommand):
    """Rejects a repeated single-valued option, and prints its help in plain-text sections.

    Importing Rich for its panels would add a tenth of a second.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, parameters = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(parameters).items():
            if count > 1 and not (parameter.multiple or getattr(parameter, "is_flag", True)):
                raise InputError(f"{parameter.opts[0]} takes one value, and was given {count}.")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                title = getattr(parameter, "rich_help_panel", None) or "General"
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=26)


def add_option_flags(names: Collection[str]) -> Callable[[Command], Command]:
    """Fill a command's `**options`: text for the options to validate, or None if not given."""

    def decorate(command: Command) -> Command:
        parameters = inspect.signature(command).parameters.values()
        own = [parameter for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
        flags = [_parameter(name) for name in FIELDS if name in names]
        command.__signature__ = inspect.Signature(own + flags)  # type: ignore[attr-defined]
        return command

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    field = FIELDS[name]
    extra: Any = field.json_schema_extra
    spelling, text = format_flag(name), field.description
    kind: Any = list[str] if name in REPEATABLE_OPTIONS or isinstance(field.default, dict) else str
    if field.annotation is bool:
        kind = bool
        if field.default:
            spelling, text = f"{spelling}/{format_flag(f'no_{name}')}", f"{text} Default: on."
    elif isinstance(field.default, str | int | float):
        text = f"{text} Default: {field.default}."
    option = typer.Option(
        spelling,
        help=text,
        metavar=extra["metavar"] or None,
        rich_help_panel=extra["section"],
        show_default=False,
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
