"""Checks on the input sets. Each yields findings, which `check` lists and `fit` acts on."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fewshift.data.dataset import Sets
from fewshift.data.findings import Finding, is_excessive
from fewshift.data.images import InputImage
from fewshift.data.names import LabelSpace, casefold_name
from fewshift.data.perceptual_hash import are_flat
from fewshift.options.inputs import Role
from fewshift.utils.errors import format_count

_MIN_IMAGES_FOR_CONTRAST = 10
_NORMAL_NAME = re.compile(
    r"good|ok|okay|normal|pass(ed)?|intact|functional|(no|non|not).?defect\w*|defect.?free"
)
_DEFECT_NAME = re.compile(
    r"defect\w*|bad|ng|n.?ok|fail(ed)?|faulty?|damaged?|anomal\w+|reject(ed)?"
)


def check_readable(images: Sequence[InputImage], origin: str) -> Iterator[Finding]:
    if unreadable := [f"{image.name} ({image.error})" for image in images if image.error]:
        fatal = is_excessive(len(unreadable), len(images))
        outcome = "which is too many to go on" if fatal else "left out"
        counts = f"{len(unreadable):,} of {format_count(len(images), 'file')}"
        message = f"{origin}: {counts} cannot be read, {outcome}"
        yield Finding("unreadable", message, unreadable, fatal)


def check_contrast(images: Sequence[InputImage], origin: str) -> Iterator[Finding]:
    signatures = [image.signature for image in images if image.signature]
    if len(signatures) >= _MIN_IMAGES_FOR_CONTRAST and are_flat(signatures):
        message = (
            f"{origin}: the images come out nearly flat, all in one even colour. Check that they "
            "are pictures and not masks, and any --black-level and --white-level"
        )
        yield Finding("flat", message, fatal=True)


def check_label_conflicts(sets: Sets, label_space: LabelSpace) -> Iterator[Finding]:
    by_digest: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for image, label, *_ in (example for examples in sets.values() for example in examples):
        if label is not None:
            by_digest[image.digest].append((image.name, label_space.labels[label]))
    conflicts = [
        " = ".join(f"{path} ({label})" for path, label in copies)
        for copies in by_digest.values()
        if len({label for _, label in copies}) > 1
    ]
    if conflicts:
        count = format_count(len(conflicts), "case")
        message = f"Identical images have different labels in {count}"
        yield Finding("conflicting_labels", message, conflicts)


def suggest_normal_class(classes: Sequence[str]) -> Iterator[Finding]:
    """Advise --normal-class if the class names are those of an inspection task."""
    normal = [name for name in classes if _NORMAL_NAME.fullmatch(casefold_name(name))]
    if not normal and len(classes) == 2:
        normal = [name for name in classes if not _DEFECT_NAME.fullmatch(casefold_name(name))]
    if len(normal) == 1:
        message = (
            f"If the other images differ from those of {normal[0]!r} only in a small part of the "
            f"frame, --normal-class {shlex.quote(normal[0])} is likely to be more accurate"
        )
        yield Finding("small_defects", message)


def check_class_coverage(sets: Sets, classes: Sequence[str]) -> Iterator[Finding]:
    def list_absent_classes(*roles: Role) -> list[str]:
        present = {example.label for role in roles for example in sets[role]}
        return [name for index, name in enumerate(classes) if index not in present]

    if sets["source"] and (absent := list_absent_classes("source", "labeled")):
        message = f"No image is labelled for {format_count(len(absent), 'class', 'classes')}"
        yield Finding("no_source_images", f"{message}, in source or target", absent)
    if not sets["labeled"]:
        yield Finding("no_target_labels", "No target image is labelled")
    elif absent := list_absent_classes("labeled"):
        message = f"No target image is labelled for {len(absent):,} of {len(classes):,} classes"
        yield Finding("no_target_labels", message, absent)
