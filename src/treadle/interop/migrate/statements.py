"""Writes import statements in the style of the one that they replace."""

import re
from collections.abc import Sequence

import libcst as cst

from treadle.interop.migrate.program import NEWLINE, ImportNode, Program

_COMMENT = re.compile(r"[ \t]*#[^\r\n]*")
_PRAGMA = re.compile(r"#\s*(noqa|type:|pyright:|pylint:)")


def from_import(
    program: Program, original: cst.ImportFrom, module: str, names: dict[int, str]
) -> str:
    """An import of some of `original`'s names, keyed by their place in it, with their comments."""
    if not NEWLINE.search(program.source(original)):
        return f"from {module} import {', '.join(names.values())}"
    assert not isinstance(original.names, cst.ImportStar)
    start, end = program.span(original)
    edges = [start, *(edge for alias in original.names for edge in _extent(program, alias)), end]
    # The text around the names. A gap's first line ends the line before; the rest lead the next.
    gaps = [NEWLINE.split(program.text[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
    outer = _indent(program, original)
    inner = _indent(program, original.names[-1])
    inner = inner if len(inner) > len(outer) else outer + program.tree.default_indent

    def trailing(gap: list[str]) -> str:
        return "".join(_COMMENT.findall(gap[0]))

    def leading(gap: list[str]) -> list[str]:
        return [inner + comment.strip() for line in gap[1:] for comment in _COMMENT.findall(line)]

    opening = trailing(gaps[0])
    lines = [f"from {module} import ({opening if 0 in names or _PRAGMA.search(opening) else ''}"]
    for place, name in names.items():
        lines += [*leading(gaps[place]), f"{inner}{name},{trailing(gaps[place + 1])}"]
    if len(original.names) - 1 in names:
        lines += leading(gaps[-1])
    return program.newline(original).join([*lines, f"{outer})"])


def joined(program: Program, original: ImportNode, statements: Sequence[str]) -> str:
    """Statements, to stand where `original` does."""
    line = program.parent(original)
    if not isinstance(line, cst.SimpleStatementLine) or len(line.body) > 1:
        return "; ".join(statements)
    comment = line.trailing_whitespace.comment
    pragma = f"  {comment.value}" if comment and _PRAGMA.search(comment.value) else ""
    return f"{pragma}{program.newline(original)}{_indent(program, original)}".join(statements)


def _extent(program: Program, alias: cst.ImportAlias) -> tuple[int, int]:
    last = alias.asname.name if alias.asname else alias.name
    return program.span(alias.name)[0], program.span(last)[1]


def _indent(program: Program, node: cst.CSTNode) -> str:
    _, line = program.first_line(node)
    return line[: len(line) - len(line.lstrip(" \t"))]
