"""Finds where a program builds LlamaIndex's integration objects, for `from_llama_index`."""

import re
from collections.abc import Iterator

import libcst as cst
from libcst.helpers import get_full_name_for_node

from treadle.interop.migrate.program import ImportNode, Program

WRAPPER = "from_llama_index"

_FACTORY = re.compile(r"a?from_\w+|a?create(_instance|_sync)?")
_TOOL_LIST = re.compile(r"to_tool_list(_async)?")


def constructions(program: Program, reference: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """The expressions that build an object of the class at `reference`, or of a subclass."""
    parent = program.parent(reference)
    if isinstance(parent, cst.Arg) and isinstance(subclass := program.parent(parent), cst.ClassDef):
        for use in program.uses_of_class(subclass):
            if use[0].node and subclass not in program.ancestors(use[0].node):
                yield from constructions(program, use[0].node)
    elif built := _call(program, reference) or _method_call(program, reference, _FACTORY):
        yield _method_call(program, built, _TOOL_LIST) or built


def needs_wrapper(program: Program, built: cst.CSTNode, staying: set[cst.CSTNode]) -> bool:
    """An object needs wrapping unless it is passed to the wrapper, or to LlamaIndex's own code."""
    for node in program.ancestors(built):
        if isinstance(node, cst.Arg) and isinstance(call := program.parent(node), cst.Call):
            name = get_full_name_for_node(call.func) or ""
            return call.func not in staying and name.rpartition(".")[2] != WRAPPER
    return True


def is_type_check(program: Program, reference: cst.CSTNode) -> bool:
    """Whether the class at `reference` is given to `isinstance`, which a wrapped object fails."""
    for node in program.ancestors(reference):
        if not isinstance(node, cst.Arg | cst.Element | cst.Tuple | cst.BinaryOperation):
            return isinstance(node, cst.Call) and get_full_name_for_node(node.func) == "isinstance"
    return False


def wrapper_import(program: Program, statement: ImportNode) -> tuple[int, str]:
    """The offset and text of a top-level import of the wrapper, as near `statement` as may be."""
    *_, top = program.ancestors(statement)
    text = f"from treadle import {WRAPPER}"
    body: list[cst.CSTNode] = list(program.tree.body)
    for line in reversed(body[: body.index(top) + 1]):
        if isinstance(line, cst.SimpleStatementLine) and isinstance(line.body[0], ImportNode):
            if len(line.body) > 1:
                break  # the rest of this line may need the wrapper
            offset, last = program.first_line(line.trailing_whitespace)
            return offset + len(last.rstrip("\r\n")), program.newline(line) + text
    first = next(iter(getattr(top, "decorators", ())), top)
    return program.first_line(first)[0], text + program.newline(top)


def _call(program: Program, function: cst.CSTNode) -> cst.CSTNode | None:
    call = program.parent(function)
    if not isinstance(call, cst.Call) or call.func is not function:
        return None
    return awaited if isinstance(awaited := program.parent(call), cst.Await) else call


def _method_call(program: Program, owner: cst.CSTNode, name: re.Pattern[str]) -> cst.CSTNode | None:
    method = program.parent(owner)
    if isinstance(method, cst.Attribute) and name.fullmatch(method.attr.value):
        return _call(program, method)
    return None
