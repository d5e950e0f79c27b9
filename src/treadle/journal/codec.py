"""JSON that keeps types.

A value that JSON lacks becomes `{"$": tag, "v": data}`. The tag is a word from a fixed table, or
the name of a model, dataclass, enum, named tuple or exception, which must be loaded to decode.
"""

import dataclasses
import hashlib
import json
import math
import re
import sys
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import AnyUrl, BaseModel

from treadle.journal.classes import find_class, known_as, name_of
from treadle.support.errors import ContextSerdeError
from treadle.support.pydantic_internals import (
    MODEL_MARK,
    assemble,
    extras_of,
    fields_of,
    fields_set_of,
    private_of,
)
from treadle.support.secrets import SECRET, scrubbed

MAX_DEPTH = 100
MAX_SIZE = 64 * 2**20

_PLAIN = frozenset({str, int, bool, type(None)})
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
_OPTIONAL_FIELDS = ("raw", "raw_output")
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}


def _base64(data: bytes | bytearray) -> str:
    return b64encode(data).decode()


def _write_moment(moment: datetime) -> list[Any]:
    return [moment.isoformat(), getattr(moment.tzinfo, "key", None)]


def _read_moment(data: list[Any]) -> datetime:
    moment = datetime.fromisoformat(data[0])
    return moment.astimezone(ZoneInfo(data[1])) if data[1] else moment


def _read_array(data: list[Any]) -> Any:
    import numpy

    dtype, shape, raw = data
    array = numpy.frombuffer(b64decode(raw), dtype).copy()
    return array[0] if shape is None else array.reshape(shape)


# Each type's tag, and the functions to its data and back.
_SCALARS: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    float: ("float", repr, float),
    complex: ("complex", repr, complex),
    bytes: ("bytes", _base64, b64decode),
    bytearray: ("bytearray", _base64, lambda text: bytearray(b64decode(text))),
    datetime: ("datetime", _write_moment, _read_moment),
    date: ("date", date.isoformat, date.fromisoformat),
    time: ("time", time.isoformat, time.fromisoformat),
    timedelta: (
        "timedelta",
        lambda t: [t.days, t.seconds, t.microseconds],
        lambda v: timedelta(*v),
    ),
    range: ("range", lambda r: [r.start, r.stop, r.step], lambda v: range(*v)),
    Decimal: ("decimal", str, Decimal),
    UUID: ("uuid", str, UUID),
    type(Path()): ("path", str, Path),
    PurePosixPath: ("posixpath", str, PurePosixPath),
    PureWindowsPath: ("windowspath", str, PureWindowsPath),
}
_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordereddict", Counter: "counter"}
_READERS: dict[str, Callable[[Any], Any]] = {
    **{tag: read for tag, _, read in _SCALARS.values()},
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": lambda v: deque(*v),
    "dict": dict,
    "ordereddict": OrderedDict,
    "counter": lambda v: Counter(dict(v)),
    "defaultdict": lambda v: defaultdict(_FACTORIES[v[0]], v[1]),
    "numpy": _read_array,
}


def json_writer(default: Callable[[Any], Any] | None = None) -> Callable[[Any], str]:
    """A function that writes compact JSON. `json.dumps` would build this encoder on every call."""
    make: Any = vars(json.encoder)["c_make_encoder"]
    chunks = make(None, default, json.encoder.encode_basestring, None, ":", ",", False, False, True)
    return lambda data: "".join(chunks(data, 0))


_to_json = json_writer()


class Unknown(dict[str, Any]):
    """The fields of a stored object whose class is not loaded."""

    name = ""


class Substitute:
    """A base for a dict or list subclass that is stored as the plain type."""

    __slots__ = ()


class _Unstorable(Exception):
    pass


def hidden(value: Any) -> dict[str, Any] | None:
    """What a user's model or dataclass holds beside its fields. treadle's own keep caches there."""
    kind = type(value)
    if kind is dict or kind.__module__.startswith("treadle."):
        return None
    if isinstance(value, BaseModel):
        return private_of(value)
    if dataclasses.is_dataclass(kind):
        held, fields = getattr(value, "__dict__", {}), kind.__dataclass_fields__
        return {k: v for k, v in held.items() if not (k in fields or hasattr(kind, k))} or None
    return None


class _Encoder:
    is_whole = False
    """Whether it refuses a value rather than leave a part of it out."""

    def encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _PLAIN or (kind is float and math.isfinite(value)):
            return value
        if depth > MAX_DEPTH:
            raise _Unstorable(f"it is nested over {MAX_DEPTH} levels deep, or holds itself")
        depth += 1
        if kind is list:
            return [v if type(v) in _PLAIN else self.encode(v, depth) for v in value]
        if kind is dict and "$" not in value and all(type(key) is str for key in value):
            return {k: v if type(v) in _PLAIN else self.encode(v, depth) for k, v in value.items()}
        if kind in _SCALARS:
            tag, write, _ = _SCALARS[kind]
            return {"$": tag, "v": write(value)}
        if hasattr(kind, MODEL_MARK):
            return self.model(value, depth)
        return self.collection(value, depth) or self.instance(value, depth)

    def collection(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is tuple:
            return {"$": "tuple", "v": [self.encode(v, depth) for v in value]}
        if kind is set or kind is frozenset:  # sorted, so that equal sets give equal text
            return {
                "$": kind.__name__,
                "v": sorted((self.encode(v, depth) for v in value), key=str),
            }
        if kind is deque:
            return {"$": "deque", "v": [[self.encode(v, depth) for v in value], value.maxlen]}
        if kind in _MAPPINGS:
            return {"$": _MAPPINGS[kind], "v": self.pairs(value, depth)}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            data = [value.default_factory.__name__, self.pairs(value, depth)]
            return {"$": "defaultdict", "v": data}
        return None

    def pairs(self, mapping: Mapping[Any, Any], depth: int) -> list[Any]:
        return [[self.encode(k, depth), self.encode(v, depth)] for k, v in mapping.items()]

    def model(self, value: BaseModel, depth: int) -> Any:
        declared, held = fields_of(type(value)), value.__dict__
        if len(held) != len(declared):
            held = {name: held[name] for name in declared if name in held}
        data = {"$": self.name(type(value)), "v": self.fields(held, depth, type(value))}
        if extras := extras_of(value):
            data["x"] = list(self.fields(extras, depth).items())
        if not (chosen := fields_set_of(value)).issuperset(held):
            data["u"] = [name for name in held if name not in chosen]
        if (private := private_of(value)) and hasattr(value, "__live_only__"):
            data["p"] = self.some(private, depth)
        elif private and hidden(value):
            data["p"] = self.private(value, private, depth)
        return data

    def private(self, holder: Any, values: dict[str, Any], depth: int) -> dict[str, Any]:
        """Keys and live objects stay out. To be whole, the class must make those again itself."""
        data = self.some({k: v for k, v in values.items() if not _is_secret(k)}, depth)
        lost = [k for k, v in values.items() if k not in data and v is not None]
        if self.is_whole and lost:
            remade: dict[str, Any] = {}
            if isinstance(holder, BaseModel):
                remade = private_of(_build_model(type(holder), {"v": dict(holder)})) or {}
            for name in lost:
                was, again = values[name], remade.get(name)
                if type(again) is not type(was) or (_is_secret(name) and again != was):
                    raise _Unstorable("it holds a key or a live object", name)
        return data

    def fields(self, values: Mapping[str, Any], depth: int, of: type = object) -> dict[str, Any]:
        data = {}
        for name, value in values.items():
            try:
                data[name] = value if type(value) in _PLAIN else self.encode(value, depth)
            except _Unstorable as error:
                is_users = of is not object and not of.__module__.startswith("treadle.")
                if name not in _OPTIONAL_FIELDS or (self.is_whole and is_users):
                    raise _Unstorable(error.args[0], name) from None
                data[name] = None
        return data

    def instance(self, value: Any, depth: int) -> Any:
        kind = type(value)
        data: Any
        if isinstance(value, Substitute):
            return self.encode(value.copy(), depth - 1)  # type: ignore[attr-defined]
        if isinstance(value, Enum):
            data = self.encode(value.value, depth)
        elif isinstance(value, BaseException):
            data = self.exception(value, depth)
        elif dataclasses.is_dataclass(kind):
            names = (field.name for field in dataclasses.fields(kind))
            held = {name: getattr(value, name) for name in names if hasattr(value, name)}
            data = self.fields(held, depth, kind)
            if (private := hidden(value)) and (kept := self.private(value, private, depth)):
                return {"$": self.name(kind), "v": data, "p": kept}
        elif isinstance(value, tuple) and hasattr(kind, "_fields"):
            data = [self.encode(v, depth) for v in value]
        elif isinstance(value, AnyUrl):
            data = str(value)
        elif is_array(value):
            shape = value.shape if kind.__name__ == "ndarray" else None
            return {"$": "numpy", "v": [value.dtype.str, shape, _base64(value.tobytes())]}
        else:
            return self.unstorable(value)
        return {"$": self.name(kind), "v": data}

    def exception(self, error: BaseException, depth: int) -> Any:
        try:
            args = self.encode(list(error.args), depth)
        except _Unstorable:
            args = [str(error)]
        held = {k: v for k, v in vars(error).items() if not _is_secret(k)}
        data = {"message": str(error), "args": args, "attributes": self.some(held, depth)}
        return _scrubbed(data, error)

    def some(self, values: Mapping[str, Any], depth: int) -> dict[str, Any]:
        """Those of an object's incidental attributes that can be stored."""
        data = {}
        for name, value in values.items():
            with suppress(_Unstorable):
                data[name] = self.encode(value, depth)
        return data

    def name(self, cls: type) -> Any:
        return name_of(cls)

    def unstorable(self, value: Any) -> Any:
        if isinstance(value, Unknown):
            raise missing_class(value.name)
        raise _Unstorable(f"it holds a {type(value).__qualname__}")


class _WholeEncoder(_Encoder):
    is_whole = True


class _Fingerprinter(_Encoder):
    """Encodes what a caller chose, leaving out what may differ from one process to the next."""

    def __init__(self, left_out: list[Any]) -> None:
        self.left_out = left_out

    def private(self, holder: Any, values: dict[str, Any], depth: int) -> dict[str, Any]:
        return {}

    def model(self, value: BaseModel, depth: int) -> Any:
        """So that stored calls are recognised, a class of ours lists in `__incidental__` the
        fields that it gained after its release. Its `__known_by__` gives stand-ins for others."""
        kind = type(value)
        chosen = {  # a default may be a time or a random id, but a container may have been filled
            name: held
            for name, held in value.__dict__.items()
            if name in fields_set_of(value)
            or (isinstance(held, list | dict | set | BaseModel) and held)
        }
        for name in getattr(kind, "__incidental__", ()):
            chosen.pop(name, None)
        if known_by := getattr(kind, "__known_by__", None):
            chosen |= {name: held for name, held in known_by(value).items() if name in chosen}
        return [known_as(kind), self.fields(chosen | (extras_of(value) or {}), depth)]

    # Where the journal would leave a part out, so does this: a replay gives the value without it.

    def fields(self, values: Mapping[str, Any], depth: int, of: type = object) -> dict[str, Any]:
        for name in _OPTIONAL_FIELDS:
            if name in values and not _encoder.some({name: values[name]}, depth):
                values = {**values, name: None}
        return super().fields(values, depth, of)

    def some(self, values: Mapping[str, Any], depth: int) -> dict[str, Any]:
        return super().some({name: values[name] for name in _encoder.some(values, depth)}, depth)

    def pairs(self, mapping: Mapping[Any, Any], depth: int) -> list[Any]:
        return sorted(super().pairs(mapping, depth), key=str)

    def name(self, cls: type) -> Any:
        return known_as(cls)

    def unstorable(self, value: Any) -> Any:
        self.left_out.append(value)
        return None


_encoder, _whole_encoder = _Encoder(), _WholeEncoder()


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    is_array = numpy and (type(value) is numpy.ndarray or isinstance(value, numpy.generic))
    return bool(is_array and value.dtype.kind in "biufcSUMm")


def _is_secret(name: str) -> bool:
    return bool(SECRET.search(name) or re.search("headers|hdrs|cookie", name, re.IGNORECASE))


def _scrubbed(data: Any, error: BaseException) -> Any:
    if isinstance(data, list):
        return [_scrubbed(item, error) for item in data]
    if isinstance(data, dict):
        return {key: item if key == "$" else _scrubbed(item, error) for key, item in data.items()}
    return scrubbed(data, error) if isinstance(data, str) else data


class MissingClassError(ContextSerdeError):
    """Stored data names a class that is not loaded."""

    short_name = ""


def missing_class(name: str) -> ContextSerdeError:
    old = re.split("[:.]", name)[-1]
    error = MissingClassError(
        f"The stored data holds a {name.replace(':', '.')}, and no such class is loaded. "
        "Import the module that defines it, or bring the class back under that name. If it was "
        f'renamed, add was="{old}" after the bases of an event, or else write `{old} = NewName`.'
    )
    error.short_name = old
    return error


def dumps(
    value: Any, what: str = "The value", limit: float = MAX_SIZE, *, whole: bool = False
) -> str:
    """The text for `value`. If it can't be stored, or stored `whole`, the error calls it `what`."""
    try:
        text = _to_json((_whole_encoder if whole else _encoder).encode(value, 0))
    except _Unstorable as error:
        reason, *field = error.args
        raise ContextSerdeError(
            f"{what} can't be stored: {reason}{f' (in {field[0]!r})' if field else ''}. "
            "Keep plain data, pydantic models and dataclasses there, and give steps live objects "
            "(files, locks, clients) through a Resource."
        ) from None
    except ValueError as error:  # an integer of thousands of digits
        raise ContextSerdeError(f"{what} can't be stored: {error}.") from None
    if len(text) > limit:
        raise ContextSerdeError(
            f"{what} takes {len(text) / 2**20:.0f} MiB, over the limit of {MAX_SIZE // 2**20} MiB. "
            "Write it to a file and keep the file's path."
        )
    return text


def fingerprint(value: Any, left_out: list[Any] | None = None) -> str:
    """A short digest that is equal for equal values. Unstorable parts go to `left_out` instead."""
    try:
        data = _Fingerprinter([] if left_out is None else left_out).encode(value, 0)
        text = json.dumps(data, sort_keys=True)
    except (_Unstorable, ValueError):
        text = ""
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def loads(text: str, classes: Mapping[str, type] | None = None, *, lenient: bool = False) -> Any:
    """The value in `text`. `lenient` gives an `Unknown` for an object whose class is not loaded."""

    def revive(data: dict[str, Any]) -> Any:
        tag = data.get("$")
        if tag is None:
            return data
        if ":" not in tag:
            return _READERS[tag](data["v"])
        cls, fields = find_class(tag, classes or {}), data["v"]
        if cls is not None:
            return _build(cls, data)
        if isinstance(fields, dict) and fields.keys() == {"message", "args", "attributes"}:
            return _build_exception(type(tag.rpartition(":")[2], (Exception,), {}), **fields)
        if not lenient:
            raise missing_class(tag)
        unknown = Unknown(fields if isinstance(fields, dict) else {"value": fields})
        unknown.update(data.get("x", ()))
        unknown.name = tag
        return unknown

    try:
        return json.loads(text, object_hook=revive)
    except ContextSerdeError:
        raise
    except _MALFORMED as error:
        raise ContextSerdeError(f"The stored data can't be read: {error!r}.") from error


def _build(cls: type, data: dict[str, Any]) -> Any:
    """Rebuild an object from its fields. They were valid when stored, so no validator runs."""
    fields = data["v"]
    if issubclass(cls, BaseModel):
        return _build_model(cls, data)
    if issubclass(cls, Enum | AnyUrl):
        return cls(fields)
    if issubclass(cls, BaseException):
        return _build_exception(cls, **fields)
    if dataclasses.is_dataclass(cls):
        return _build_dataclass(cls, fields, data.get("p", {}))
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _build_named_tuple(cls, fields)
    raise ContextSerdeError(f"The stored data names {cls.__qualname__}, which is not a data class.")


def _lacking(cls: type, name: str) -> ContextSerdeError:
    return ContextSerdeError(
        f"A stored {cls.__name__} has no {name!r}. Give it a default, as in `{name}: TYPE = VALUE`."
    )


def _build_dataclass(cls: type, stored: dict[str, Any], private: dict[str, Any]) -> object:
    instance: object = object.__new__(cls)
    getattr(instance, "__dict__", {}).update(private)
    for field in dataclasses.fields(cls):
        if field.name in stored:
            object.__setattr__(instance, field.name, stored[field.name])
        elif field.default is not dataclasses.MISSING:
            object.__setattr__(instance, field.name, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(instance, field.name, field.default_factory())
        elif field.init:
            raise _lacking(cls, field.name)
    return instance


def _build_named_tuple(cls: Any, stored: list[Any]) -> Any:
    added = cls._fields[len(stored) :]
    if added and added[0] not in cls._field_defaults:
        raise _lacking(cls, added[0])
    return tuple.__new__(cls, [*stored[: len(cls._fields)], *map(cls._field_defaults.get, added)])


def _build_model(cls: type[BaseModel], data: dict[str, Any]) -> BaseModel:
    stored, fields = data["v"] | dict(data.get("x", ())), {}
    chosen = stored.keys() - data.get("u", ())
    for name, spec in fields_of(cls).items():
        if name in stored:
            fields[name] = stored.pop(name)
        elif spec.is_required():
            raise _lacking(cls, name)
        else:
            fields[name] = spec.get_default(call_default_factory=True, validated_data=fields)
    extras = stored if cls.model_config.get("extra") == "allow" else None
    model = assemble(cls, fields, chosen if extras else chosen - set(stored), extras)
    if (private := private_of(model)) is not None:
        private.update(data.get("p", ()))
    return model


def _build_exception(
    cls: type[BaseException], message: str, args: list[Any], attributes: dict[str, Any]
) -> BaseException:
    """Keep the type and the message, without running a constructor of unknown shape."""
    with suppress(TypeError, AttributeError, LookupError):
        error = cls.__new__(cls, *args)
        error.args = tuple(args)
        vars(error).update(attributes)
        if str(error) == message:
            return error
    namespace = {"__str__": lambda _: message, "__module__": cls.__module__}
    for base in cls.__mro__:  # some, such as pydantic's, can't be made or subclassed from Python
        with suppress(TypeError):
            same: type[BaseException] = type(cls.__name__, (base,), namespace)
            error = same.__new__(same, *args)
            vars(error).update(attributes)
            return error
    raise AssertionError("BaseException can always be subclassed")
