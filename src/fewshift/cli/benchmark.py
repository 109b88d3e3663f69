"""The `fewshift benchmark` subcommands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fewshift.cli.display import print_text
from fewshift.cli.options import StrictCommand, add_option_flags
from fewshift.options.settings import FIELDS, NOT_IN_GRIDS
from fewshift.utils.errors import FewshiftError, format_count, format_list

app = typer.Typer(
    help="Run grids, and make the paper's tables and figures.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def _create_option(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description, show_default=False)


ResultsDirectory = Annotated[Path, typer.Argument(metavar="DIR", help="The --out of a grid.")]
WhereOption = Annotated[
    list[str] | None,
    _create_option("NAME=A,B", "Keep only the runs with these values. Repeat for more."),
]


@app.command(cls=StrictCommand)
@add_option_flags(FIELDS.keys() - NOT_IN_GRIDS)
def run(
    dataset: Annotated[
        str,
        typer.Argument(help="office-home, domainnet, office31, suite, or a directory of domains."),
    ],
    out: Annotated[
        Path, _create_option("DIR", "The results directory. Its finished runs are skipped.")
    ],
    root: Annotated[str | None, _create_option("DIR", "The images of a named dataset.")] = None,
    lists: Annotated[str | None, _create_option("DIR", "Its published split lists.")] = None,
    tasks: Annotated[str | None, _create_option("A:B,…", "Default: all of the dataset's.")] = None,
    shots: Annotated[
        str | None, _create_option("N,…", "Labels per target class. Default: 1,3.")
    ] = None,
    seeds: Annotated[str | None, _create_option("N,…", "Default: 0,1,2.")] = None,
    methods: Annotated[
        str | None, _create_option("NAME,…", "Names, or FILE.py:Class. Default: the paper's eight.")
    ] = None,
    variants: Annotated[
        str | None,
        _create_option("NAME,…", "plain, control (SLA with alpha 0) and sla. Default: all."),
    ] = None,
    vary: Annotated[
        list[str] | None,
        _create_option("NAME=A,B", "Run each value of an option. Repeat for more."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List and time the work.")] = False,
    **options: Any,
) -> None:
    """Train and score every combination, and print the table."""
    from fewshift import benchmark

    options |= {"root": root, "lists": lists, "tasks": tasks, "shots": shots, "seeds": seeds}
    options |= {"methods": methods, "variants": variants, "vary": vary}
    if dry_run:
        pending, skipped_count, training_hours, extraction_hours = benchmark.dry_run(
            dataset, out, **options
        )
        print_text("\n".join(pending))
        print_text(
            f"{format_count(len(pending), 'run')} to do, and {skipped_count:,} done already."
        )
        print_text(f"Training will take roughly {training_hours:,.2f} hours on this device.")
        if extraction_hours:
            print_text(
                f"Features take up to {extraction_hours:,.2f} hours more, unless they are cached."
            )
        return
    failed = benchmark.run(dataset, out, **options).failed
    print_text(benchmark.table(out), end="")
    if failed:
        raise FewshiftError(f"{format_count(len(failed), 'run')} failed. {format_list(failed, 3)}")


@app.command(cls=StrictCommand)
def table(
    results_directory: ResultsDirectory,
    format: Annotated[str, typer.Option(metavar="F", help="markdown, csv or latex.")] = "markdown",
    score: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="test, last, without-validation, validation, ppc, labeled-centres or "
            "pseudo-centres.",
        ),
    ] = "test",
    baseline: Annotated[
        str | None,
        _create_option("METHOD[+sla]", "Pair every row with this. Default: SLA's control."),
    ] = None,
    where: WhereOption = None,
    by_task: Annotated[bool, typer.Option(help="Give each task a column.")] = True,
    outdated: Annotated[bool, typer.Option("--outdated", help="Add superseded runs.")] = False,
) -> None:
    """Print the stored results."""
    from fewshift import benchmark

    print_text(
        benchmark.table(results_directory, format, score, baseline, where, by_task, outdated),
        end="",
    )


@app.command(cls=StrictCommand)
def figures(
    results_directory: ResultsDirectory,
    out: Annotated[Path, _create_option("DIR", "The output directory for the PNG files.")],
    where: WhereOption = None,
    classes: Annotated[
        str | None, _create_option("NAME,…", "The classes to show. Default: those most confused.")
    ] = None,
) -> None:
    """Draw the paper's analyses for one task: choose it with --where task=A:B."""
    from fewshift import benchmark

    captions = benchmark.figures(
        results_directory, out, where, classes.split(",") if classes else None
    )
    for file, caption in captions.items():
        print_text(f"{file}: {caption}")
