"""From a dataset as listed to the one that is trained on: readable, disjoint and sorted."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fewshift.data import checks
from fewshift.data.dataset import Dataset, Example, Sets
from fewshift.data.duplicates import find_overlap
from fewshift.data.findings import Finding
from fewshift.data.rows import HELD_OUT
from fewshift.options.inputs import ROLES, Role
from fewshift.utils.errors import format_count


class _OverlapRule(NamedTuple):
    """What to do with the images of `role` that are also in `other`."""

    role: Role
    other: Role
    remove: bool
    by_group: bool = False
    by_pixels: bool = False  # a re-encoded copy counts too
    report: bool = True


_RULES = (
    _OverlapRule("source", "test", remove=True, by_group=True, by_pixels=True),
    _OverlapRule("labeled", "test", remove=True, by_group=True, by_pixels=True),
    _OverlapRule("unlabeled", "test", remove=True, by_group=True, by_pixels=True),
    _OverlapRule("validation", "test", remove=True, by_group=True, by_pixels=True),
    # Validation on training labels would select the checkpoint that memorizes them.
    _OverlapRule("validation", "source", remove=True, by_pixels=True),
    _OverlapRule("validation", "labeled", remove=True, by_pixels=True),
    _OverlapRule("validation", "labeled", remove=False, by_group=True),
    # The usual case: one target directory, and a growing file of labels for it.
    _OverlapRule("unlabeled", "labeled", remove=True, report=False),
    # A copy in the source would leak a label to the cross-validation fold that holds it out.
    _OverlapRule("source", "labeled", remove=True, by_pixels=True),
    _OverlapRule("labeled", "source", remove=False, by_group=True),
    _OverlapRule("unlabeled", "source", remove=False),
)


def validate_dataset(dataset: Dataset) -> Dataset:
    """Return the usable images, with a finding for each problem.

    Before the images are decoded, only their headers and digests are checked.
    """
    findings = list(dataset.findings)
    groups = {e.image.digest: e.group for e in dataset.get_examples(*ROLES) if e.group}
    sets: Sets = {}
    for role, examples in dataset.sets.items():
        findings += checks.check_readable(images := dataset.get_images(role), f"--{role}")
        findings += checks.check_contrast(images, f"--{role}")
        # An image in a directory has the group that any table gives its content.
        readable = [
            example._replace(group=example.group or groups.get(example.image.digest, ""))
            for example in examples
            if not example.image.error
        ]
        sets[role] = sorted(readable, key=lambda example: example.sort_key)
    # The app draws its random sample from --unlabeled, so that overlap is not worth a finding.
    sample = {example.image.digest for example in sets["test"] if example.picked == HELD_OUT}
    sets["unlabeled"] = [e for e in sets["unlabeled"] if e.image.digest not in sample]
    findings += checks.check_label_conflicts(sets, dataset.label_space)
    for rule in _RULES:
        findings += _apply_rule(rule, sets)
    findings += checks.check_class_coverage(sets, dataset.classes)
    return replace(dataset, sets=sets, findings=findings)


def _apply_rule(rule: _OverlapRule, sets: Sets) -> Iterator[Finding]:
    examples, role, other = sets[rule.role], f"--{rule.role}", f"--{rule.other}"
    overlap = find_overlap(examples, sets[rule.other], rule.by_group, rule.by_pixels)
    if rule.remove:
        sets[rule.role] = [e for index, e in enumerate(examples) if index not in overlap.shared]
    if overlap.shared and rule.report:
        details = sorted(_describe(examples[index], rule.by_group) for index in overlap.shared)
        message = f"{other} shares {format_count(len(details), 'image')} with {role}"
        if rule.by_group and any(example.group for example in examples):
            message += ", as copies or by group"
        elif rule.by_pixels:
            message += ", as the same files or as copies"
        is_empty = not sets[rule.role]
        if rule.remove:
            message += f"; {'nothing is left of' if is_empty else 'left out of'} {role}"
        yield Finding("leak", message, details, fatal=is_empty)
    if overlap.similar and rule.other == "test":
        message = (
            f"{role} has {format_count(len(overlap.similar), 'image')} that closely resemble "
            f"{other} images without being proven copies, and so are kept. If they show the same "
            "objects, give them a common group"
        )
        yield Finding("similar", message, sorted(examples[i].image.name for i in overlap.similar))


def _describe(example: Example, with_group: bool) -> str:
    group = f" (group {example.group})" if example.group and with_group else ""
    return example.image.name + group
