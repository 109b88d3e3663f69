"""Exception types, and helpers for formatting error messages."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

PYTORCH_MODULES = ("torch", "torchvision", "timm")


class FewshiftError(Exception):
    """Base class of expected errors. The CLI prints the message without a traceback."""


class InputError(FewshiftError, ValueError):
    """An invalid input file or option value."""


def suggest_spelling(name: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean ...?" if exactly one of `candidates` is close to `name`, else "".

    Names with different numbers, such as 007 and 070, or 'type 1' and 'type 2', never match.
    """

    def extract_numbers(text: str) -> list[str]:
        return [digits.lstrip("0") for digits in re.findall(r"\d+", text)]

    def normalize_name(text: str) -> str:
        decomposed = unicodedata.normalize("NFKD", text.casefold())
        return re.sub(r"[\W_]|(?<!\d)0+(?=\d)", "", decomposed)

    query = normalize_name(name)
    matches = [other for other in candidates if _is_within_one_edit(query, normalize_name(other))]
    if re.search(r"\d", name):
        matches = [match for match in matches if extract_numbers(match) == extract_numbers(name)]
    matches = [match for match in matches if normalize_name(match) == query] or matches
    return f" Did you mean {matches[0]!r}?" if len(matches) == 1 else ""


def _is_within_one_edit(first: str, second: str) -> bool:
    """Return whether the Damerau-Levenshtein distance is 0, or 1 for a plausible typo."""
    max_length, prefix_length = max(len(first), len(second)), _count_common_prefix(first, second)
    first, second = first[prefix_length:], second[prefix_length:]
    suffix_length = _count_common_prefix(first[::-1], second[::-1])
    first, second = first[: len(first) - suffix_length], second[: len(second) - suffix_length]
    if len(first) == len(second) == 1:
        # A substitution in a short name, or at either end, is usually a different name: cat, hat.
        return max_length >= 6 and prefix_length > 0 and suffix_length > 0
    is_single_edit = len(first + second) == 1 or (len(first) == 2 and first == second[::-1])
    return first == second or (is_single_edit and max_length >= 4)


def _count_common_prefix(first: str, second: str) -> int:
    mismatches = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))


def format_list(names: Sequence[str], limit: int = 5) -> str:
    joined = ", ".join(names[:limit])
    return joined if len(names) <= limit else f"{joined} and {len(names) - limit:,} more"


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(f"{purpose} needs the {extra!r} extra: pip install {' '.join(missing)}")


def has_pytorch() -> bool:
    return all(map(find_spec, PYTORCH_MODULES))


def require_pytorch(purpose: str) -> None:
    """Each package that imports PyTorch calls this in its `__init__.py`, so callers need not."""
    require_extra("torch", purpose, *PYTORCH_MODULES)


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA has a dedicated exception type, so match the CPU and MPS errors by message.
        patterns = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
        if isinstance(error, MemoryError) or any(pattern in str(error) for pattern in patterns):
            raise FewshiftError(
                "Out of memory. Lower --image-size or --batch-size, choose a smaller --backbone, "
                "or use --mode frozen or another --device."
            ) from error
        raise
