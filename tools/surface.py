"""The public Python names, read from the source, for the API reference and the pins."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import griffe

import treadle

ROOT = Path(__file__).parent.parent
UNANNOTATED = {  # classes that users are given but no annotation leads to, by the way to them
    "Context.store": "workflow.store.store.Store",
    "Settings": "settings._Settings",
}


@dataclass(frozen=True)
class Entry:
    name: str
    """What follows `treadle.`, such as `step` or `retry.wait_fixed`."""
    item: griffe.Object
    given_by: str | None = None
    """For a class that is not imported: a public name that returns one."""

    @property
    def parameters(self):
        return [] if self.given_by or self.name in UNANNOTATED else parameters(self.item)


@cache
def package():
    return griffe.load("treadle", search_paths=[ROOT / "src"], allow_inspection=False)


@cache
def entries():
    """The exported names, and every class that one of them returns, at any remove."""
    found = list(_exported())
    paths = {entry.item.path for entry in found}
    for entry in found:  # which grows meanwhile
        inside = members(entry.item) if entry.item.is_class else []
        for item in (entry.item, *inside):
            way = entry.name if item is entry.item else f"{entry.name}.{item.name}"
            for cls in _classes_given_by(item):
                if cls.path not in paths:
                    paths.add(cls.path)
                    found.append(Entry(cls.name, cls, way))
    return sorted(found, key=lambda entry: entry.name)


def _classes_given_by(item):
    annotation = None if item.is_class else item.annotation
    for part in annotation.iterate(flat=True) if isinstance(annotation, griffe.Expr) else ():
        if isinstance(part, griffe.ExprName) and part.canonical_path.startswith("treadle."):
            with suppress(KeyError):  # a name for type checkers alone
                if (named := _defined(package()[part.canonical_path.partition(".")[2]])).is_class:
                    yield named


@cache
def _exported():
    names = {name: name for name in treadle.__all__} | UNANNOTATED
    for module in ("retry", "testing"):
        names |= {f"{module}.{name}": f"{module}.{name}" for name in package()[module].exports}
    return [Entry(name, _defined(package()[path])) for name, path in sorted(names.items())]


def _defined(item):
    return item.final_target if item.is_alias else item


@cache
def _names_by_path():
    return {entry.item.path: entry.name for entry in _exported()}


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
    public = [base for base in cls.mro() if base.path in _names_by_path()]
    inherited = {name for base in public for name in base.all_members}
    above = {each.path for base in public for each in (base, *base.mro())}
    own = {each.path for each in (cls, *cls.mro())} - above
    arguments = {each.name for each in parameters(cls)}
    return [
        member
        for name, member in zip(
            cls.all_members, map(_defined, cls.all_members.values()), strict=True
        )
        if _is_public(member, arguments)
        and (name not in inherited or (member.parent.path in own and member.has_docstring))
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


def default_of(parameter):
    """A default's source text. A marked number is shown as the number that it equals."""
    default = parameter.default
    return default and re.sub(r"^UnlessDurable\((.*)\)$", r"\1", str(default))
