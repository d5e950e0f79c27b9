"""What programs may rely on: the names, signatures, commands and routes in tests/public.txt.

    uv run python -m tools.pins

adds what is new to that file, and refuses if anything in it was broken. A line is a thing, then
what is promised of it. `1:x` is a first argument, `x=` can be left out, and `x!` must be given.
`X()` is an object that programs are given, of a class that they can't import.
"""

import ast
import sys

import typer
from griffe import ParameterKind
from pydantic import BaseModel

import treadle
from tools import surface
from treadle.cli import app

FILE = surface.ROOT / "tests" / "public.txt"


def current():
    return {**dict(_names()), **dict(_commands("treadle", typer.main.get_command(app))), **_http()}


def pinned():
    lines = (line.split(" -- ") for line in FILE.read_text("utf-8").splitlines())
    return {thing: promises.split() for thing, promises in lines}


def breaks(old, new):
    """Each way in which a program written for `old` could fail on `new`."""
    for thing, promises in old.items():
        if thing not in new:
            yield f"{thing} is gone"
            continue
        kept = {*new[thing], *(each.split("=")[0] + "!" for each in new[thing] if "=" in each)}
        yield from (f"{thing} has lost {each}" for each in promises if each not in kept)
        added = (each for each in new[thing] if each not in promises)
        yield from (f"{thing} now needs {each}" for each in added if each.endswith("!"))


def _names():
    for entry in surface.entries():
        name = f"{entry.name}()" if entry.given_by else f"treadle.{entry.name}"
        yield name, [*_promises(entry.item, entry.parameters), *_fields(entry)]
        for member in surface.members(entry.item) if entry.item.is_class else ():
            yield f"{name}.{member.name}", _promises(member, surface.parameters(member))


def _fields(entry):
    """The keywords of a pydantic model, which has no signature in the source."""
    value = getattr(treadle, entry.name, None)
    if isinstance(value, type) and issubclass(value, BaseModel):
        for name, field in value.model_fields.items():
            yield name + ("!" if field.is_required() else "=")


def _promises(item, parameters):
    if item.is_attribute:
        return ["attribute"]
    promises = ["async" if "async" in item.labels else item.kind.value]
    if item.is_class:
        promises += [f"is:{base}" for base in surface.public_bases(item)]
    for place, each in enumerate(parameters, 1):
        if each.kind is ParameterKind.var_positional:
            promises.append("*")
        elif each.kind is ParameterKind.var_keyword:
            promises.append("**")
        else:
            at = "" if each.kind is ParameterKind.keyword_only else f"{place}:"
            promises.append(at + each.name + _default(surface.default_of(each)))
    return promises


def _default(source):
    """Numbers, flags and None are pinned. Text, such as a prompt or a model's name, may improve."""
    if source is None:
        return "!"
    value = ast.parse(str(source), mode="eval").body
    plain = isinstance(value, ast.Constant) and isinstance(value.value, int | float | None)
    return f"={source}" if plain else "="


def _commands(name, command):
    promises = ["command"]
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        words = each.opts + each.secondary_opts
        if each in arguments:
            words = [f"{arguments.index(each) + 1}:{'many' if each.nargs < 0 else 'one'}"]
        promises += [word + ("!" if each.required else "=") for word in words]
    yield name, promises
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)


def _http():
    document = treadle.WorkflowServer().app.openapi()
    found = {}
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            beside_path = (each for each in route.get("parameters", ()) if each["in"] != "path")
            given = {each["name"]: each["required"] for each in beside_path}
            for content in route.get("requestBody", {}).get("content", {}).values():
                body = content["schema"]
                given |= {key: key in body.get("required", ()) for key in body["properties"]}
            found[f"{method.upper()} {path}"] = [
                *(status for status in route["responses"] if status.startswith("2")),
                *(key + ("!" if required else "=") for key, required in given.items()),
            ]
    for name, schema in document["components"]["schemas"].items():
        found[f"JSON {name}"] = list(schema["properties"])
    return found


if __name__ == "__main__":
    now = current()
    if broken := list(breaks(pinned(), now)):
        sys.exit("\n".join(["Released programs would break:", *broken]))
    FILE.write_text("".join(f"{k} -- {' '.join(v)}\n" for k, v in now.items()), "utf-8")
