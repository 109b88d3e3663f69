"""The results of input checks. `check` lists them, and `fit` warns or raises."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fewshift.utils.errors import InputError, format_list
from fewshift.utils.progress import log

# A count above both limits indicates a systematic cause, and not a few bad files.
_MAX_EXCLUDED_COUNT, _MAX_EXCLUDED_PROPORTION = 5, 0.1


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    details: list[str] = field(default_factory=list)  # the files, groups or classes concerned
    fatal: bool = False

    def __str__(self) -> str:
        details = f": {format_list(self.details)}" if self.details else ""
        return f"{self.message}{details}."


def is_excessive(excluded_count: int, total_count: int) -> bool:
    """Whether excluding this many images of a set is fatal."""
    limit = max(_MAX_EXCLUDED_COUNT, _MAX_EXCLUDED_PROPORTION * total_count)
    return excluded_count == total_count or excluded_count > limit


def raise_if_fatal(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.fatal:
            raise InputError(str(finding))


def report_findings(findings: Iterable[Finding]) -> None:
    raise_if_fatal(findings := list(findings))
    for finding in findings:
        log.warning("%s", finding)
