"""`docs/api.md` and the NumPy docstrings agree with the public names and their signatures."""

import inspect
import re
from pathlib import Path

import pytest

import fewshift
import fewshift.benchmark
import fewshift.methods

REFERENCE = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
# An entry is a qualified name, with any signature, at the start of a line or of a table row.
ENTRY_PATTERN = re.compile(r"^(?:\| )?`(fewshift\.[\w.]+)(\(.*?\))?`", re.M)


def list_section_names(member, title):
    """Return the names in the section `title` of a NumPy docstring, with any leading asterisks."""
    docstring = inspect.cleandoc(member.__doc__ or "")
    section = re.search(rf"^{title}\n-+\n(.*?)(?=^\w+\n-+$|\Z)", docstring, re.M | re.S)
    entries = re.findall(r"^[^\s:][^:\n]*", section[1], re.M) if section else []
    return [name.strip() for entry in entries for name in entry.split(",")]


def is_public_member(owner, name, member):
    if name.startswith("_") or not (inspect.isfunction(member) or isinstance(member, property)):
        return False
    # Model also has methods for other packages, which have no NumPy docstring.
    return owner is not fewshift.Model or bool(list_section_names(member, "Parameters"))


def collect_public_objects():
    objects = {}
    for module in (fewshift, fewshift.benchmark, fewshift.methods):
        for name in module.__all__:
            objects[f"{module.__name__}.{name}"] = owner = getattr(module, name)
            for member_name, member in vars(owner).items() if inspect.isclass(owner) else ():
                if is_public_member(owner, member_name, member):
                    objects[f"{module.__name__}.{name}.{member_name}"] = member
    return objects


def has_public_signature(member):
    """A class has a public constructor if its docstring has a Parameters section."""
    return inspect.isfunction(member) or bool(list_section_names(member, "Parameters"))


def list_parameters(member):
    """Return the parameters without `self` and without annotations."""
    return [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(member).parameters.values()
        if parameter.name != "self"
    ]


PUBLIC_OBJECTS = collect_public_objects()
CALLABLE_NAMES = [name for name, member in PUBLIC_OBJECTS.items() if has_public_signature(member)]


def test_reference_lists_each_public_name_once():
    actual = [name for name, _ in ENTRY_PATTERN.findall(REFERENCE)]
    assert sorted(actual) == sorted(PUBLIC_OBJECTS)


def test_reference_has_the_actual_signatures():
    actual = {name: signature for name, signature in ENTRY_PATTERN.findall(REFERENCE) if signature}
    expected = {
        name: str(inspect.Signature(list_parameters(PUBLIC_OBJECTS[name])))
        for name in CALLABLE_NAMES
    }
    assert actual == expected


def test_reference_mentions_each_documented_attribute():
    missing = [
        f"{name}.{attribute}"
        for name, member in PUBLIC_OBJECTS.items()
        for attribute in list_section_names(member, "Attributes")
        if f"`{attribute}`" not in REFERENCE
    ]
    assert missing == []


@pytest.mark.parametrize("name", CALLABLE_NAMES)
def test_docstring_parameters_match_signature(name):
    member = PUBLIC_OBJECTS[name]
    expected = [str(parameter).partition("=")[0] for parameter in list_parameters(member)]
    assert list_section_names(member, "Parameters") == expected
