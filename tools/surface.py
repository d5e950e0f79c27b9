"""The public Python names, read from the source, for the API reference and the pins."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import griffe

import treadle

ROOT = Path(__file__).parent.parent
HANDED_OUT = {  # classes that users are given but never import, by the way to them
    "Context.store": "workflow.store.Store",
    "Settings": "support.settings._Settings",
}


@dataclass(frozen=True)
class Entry:
    name: str
    """What follows `treadle.`, such as `step` or `retry.wait_fixed`."""
    item: griffe.Object

    @property
    def parameters(self):
        return [] if self.name in HANDED_OUT else parameters(self.item)


@cache
def package():
    return griffe.load("treadle", search_paths=[ROOT / "src"], allow_inspection=False)


@cache
def entries():
    names = {name: name for name in treadle.__all__} | HANDED_OUT
    for module in ("retry", "testing"):
        names |= {f"{module}.{name}": f"{module}.{name}" for name in package()[module].exports}
    return [Entry(name, _defined(package()[path])) for name, path in sorted(names.items())]


def _defined(item):
    return item.final_target if item.is_alias else item


@cache
def _names_by_path():
    return {entry.item.path: entry.name for entry in entries()}


def public_bases(cls):
    """The names of the public classes that `cls` derives from, nearest first."""
    return [_names_by_path()[base.path] for base in cls.mro() if base.path in _names_by_path()]


def parameters(item):
    """A function's or a constructor's, with `**kwargs: Unpack[Some]` spelled out."""
    found = []
    for each in () if item.is_attribute else item.parameters:
        if isinstance(each.annotation, griffe.ExprSubscript) and (
            each.annotation.left.canonical_name == "Unpack"
        ):
            keywords = package()[each.annotation.slice.canonical_path.removeprefix("treadle.")]
            found += [
                griffe.Parameter(
                    name,
                    annotation=field.annotation,
                    kind=griffe.ParameterKind.keyword_only,
                    default="...",
                )
                for name, field in keywords.all_members.items()
            ]
        elif each.name not in ("self", "cls"):
            found.append(each)
    return found


def members(cls):
    """The public methods and attributes of `cls` that no public base has already."""
    inherited = {
        name for base in cls.mro() if base.path in _names_by_path() for name in base.all_members
    }
    arguments = {each.name for each in parameters(cls)}
    return [
        member
        for name, member in zip(
            cls.all_members, map(_defined, cls.all_members.values()), strict=True
        )
        if _is_public(member, arguments)
        and (name not in inherited or (member.parent is cls and member.has_docstring))
    ]


def _is_public(member, arguments):
    if member.name.startswith("_"):
        return member.name == "__call__" and member.has_docstring
    if member.name in ("model_config", "model_post_init"):
        return False
    if member.is_function:  # a step of treadle's own is the engine's to call
        return not any(each.callable_path.endswith("step.step") for each in member.decorators)
    constructor = member.parent.members.get("__init__")
    set_in_constructor = constructor and (
        constructor.lineno <= member.lineno <= constructor.endlineno
    )
    return not set_in_constructor or member.name in arguments or member.has_docstring
