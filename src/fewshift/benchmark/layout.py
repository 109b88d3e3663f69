"""Format result tables as Markdown, CSV or LaTeX, escaping each format's special characters."""

import csv
import io
import re
from typing import NamedTuple

from fewshift.benchmark.rows import Gain
from fewshift.utils.csv_cells import escape_cell

_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "→": r"$\rightarrow$",
    "\N{GREEK SMALL LETTER ALPHA}": r"$\alpha$",
    **{character: f"${character}$" for character in "<>|"},
    **{character: "\\" + character for character in "&%$#_{}"},
}


class Statistic(NamedTuple):
    mean: float
    std: float | None
    is_complete: bool  # True if no seed is missing


class TableRow(NamedTuple):
    name: str
    statistics: list[Statistic | None]
    gain: Gain | None
    baseline_name: str = ""  # the name of the comparison row; empty if that is the control


class Section(NamedTuple):
    dataset: str
    shots: int
    caption: str
    columns: list[str]
    rows: list[TableRow]
    notes: list[str]


def format_markdown(sections: list[Section]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*|<>]|\](?=\()|(?<!\w)_)", r"\\\1", text)

    blocks = []
    for section in sections:
        header, *body = (
            f"| {' | '.join(map(escape, cells))} |" for cells in _format_cells(section)
        )
        separator = "|---|" + "--:|" * (len(section.columns) + 1)
        blocks += [escape(section.caption), "\n".join([header, separator, *body])]
        blocks.append("\n".join(f"- {escape(note)}" for note in section.notes))
    return "\n\n".join(filter(None, blocks)) + "\n"


def format_latex(sections: list[Section]) -> str:
    """Return LaTeX tables, which require the booktabs package."""

    def escape(text: str) -> str:
        return text.translate(str.maketrans(_LATEX_ESCAPES))

    blocks = []
    for section in sections:
        # The leading {} stops LaTeX from parsing an initial [ or * as an argument of `\\`.
        header, *body = (
            "{}" + " & ".join(map(escape, cells)) + r" \\" for cells in _format_cells(section)
        )
        blocks += [
            r"\begin{table}",
            rf"\caption{{{escape(' '.join([section.caption, *section.notes]))}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(section.columns) + 1)}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            *(r"\end{tabular}", r"\end{table}", ""),
        ]
    return "\n".join(blocks)


def format_csv(sections: list[Section]) -> str:
    """Return one CSV row per statistic. The gain and the notes are in the rows of task `mean`."""
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    columns = "dataset shots row task mean sd complete gain gain_low gain_high pairs against notes"
    writer.writerow(columns.split())
    for section in sections:
        for name, statistics, gain, baseline_name in section.rows:
            for column, statistic in zip(section.columns, statistics, strict=True):
                cells = [
                    section.dataset,
                    section.shots,
                    name,
                    column,
                    *(statistic or ("", "", False)),
                ]
                if gain and column == "mean":
                    cells += [
                        gain.mean,
                        *(gain.interval or ("", "")),
                        gain.pair_count,
                        baseline_name,
                    ]
                cells += [""] * (12 - len(cells)) + [" ".join(section.notes) * (column == "mean")]
                writer.writerow(map(_format_csv_cell, cells))
    return buffer.getvalue()


def _format_csv_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.3f}"
    return escape_cell(value) if isinstance(value, str) else value


def _format_cells(section: Section) -> list[list[str]]:
    header = ["", *section.columns, "gain (95% interval)"]
    body = [
        [
            name,
            *map(_format_statistic, statistics),
            _format_gain(gain) + (f" over {baseline_name}" if baseline_name else ""),
        ]
        for name, statistics, gain, baseline_name in section.rows
    ]
    return [header, *body]


def _format_statistic(statistic: Statistic | None) -> str:
    if statistic is None:
        return "missing"
    std = "" if statistic.std is None else f" ± {statistic.std:.1f}"
    return f"{statistic.mean:.1f}{std}{'' if statistic.is_complete else '*'}"


def _format_gain(gain: Gain | None) -> str:
    if gain is None:
        return ""
    interval = " ({:+.1f} to {:+.1f})".format(*gain.interval) if gain.interval else ""
    return f"{gain.mean:+.1f}{interval}{'' if gain.is_complete else '*'}"


FORMATTERS = {"markdown": format_markdown, "csv": format_csv, "latex": format_latex}
