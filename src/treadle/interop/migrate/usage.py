"""Finds the keywords and attributes that a program uses, and that treadle's classes lack.

It follows objects through assignments, type hints, loops, `isinstance` and the file's own functions
and classes, in the order of the text. Of any other object it says nothing.
"""

import ast
import re
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, NamedTuple

import treadle
from treadle.interop.migrate import names, surface
from treadle.interop.migrate.surface import Instance, Items, Method
from treadle.support.errors import MissingExtraError

Kind = Literal["keyword", "attribute", "private", "value", "mixed", "storage", "tool_calls"]

_STORAGE_FILE = re.compile(r"\b(docstore|index_store|\w*vector_store|graph_store)\.json$")
_MODES: dict[str, list[str]] = {
    "response_mode": [*treadle.ResponseMode],
    "chat_mode": [*treadle.ChatMode],
    "vector_store_query_mode": [*treadle.VectorStoreQueryMode],
}


class Misuse(NamedTuple):
    line: int
    owner: str
    name: str
    kind: Kind


@dataclass(frozen=True)
class _Module:
    path: str


@dataclass(frozen=True)
class _Theirs:
    """A class that stays LlamaIndex's."""

    name: str


@dataclass(frozen=True)
class _Subclass:
    """A class of the program's, on one of treadle's."""

    base: type
    has_constructor: bool


@dataclass(frozen=True)
class _Function:
    result: Any


@dataclass(frozen=True)
class _AgentRun:
    """A handler whose result is known."""


def misuses(text: str, is_own: Callable[[str], bool]) -> list[Misuse]:
    """Find the misuses in a program, before or after its imports are changed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except SyntaxError:  # it is newer than this Python
        return []
    checker = _Checker(tree, is_own)
    checker.visit(tree)
    return sorted({*checker.found, *_reads_of_raw_calls(tree)})


def _reads_of_raw_calls(tree: ast.AST) -> Iterator[Misuse]:
    for node in ast.walk(tree):
        match node:
            case (
                ast.Subscript(ast.Attribute(attr="additional_kwargs"), ast.Constant("tool_calls"))
                | ast.Compare(
                    ast.Constant("tool_calls"), _, [ast.Attribute(attr="additional_kwargs")]
                )
                | ast.Call(
                    ast.Attribute(ast.Attribute(attr="additional_kwargs"), "get"),
                    [ast.Constant("tool_calls"), *_],
                )
            ):
                yield Misuse(node.lineno, "additional_kwargs", "tool_calls", "tool_calls")


def _defined(tree: ast.AST) -> Iterator[str]:
    """The attributes that the program's own classes have, or that it checks for."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls"), ctx=ast.Store(), attr=name):
                yield name
            case ast.Call(func=ast.Name(id="hasattr"), args=[_, ast.Constant(value=str(name))]):
                yield name
            case ast.ClassDef(body=body):
                for part in body:
                    targets = getattr(part, "targets", [getattr(part, "target", part)])
                    yield from (getattr(t, "id", None) or getattr(t, "name", "") for t in targets)


class _Checker(ast.NodeVisitor):
    """Visiting an expression gives what is known of its value."""

    def __init__(self, tree: ast.AST, is_own: Callable[[str], bool]) -> None:
        self.found: set[Misuse] = set()
        self._is_own, self._defined = is_own, set(_defined(tree))
        self._known: ChainMap[str, Any] = ChainMap()  # by a name, or a path such as `self.llm`

    def generic_visit(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            self.visit(child)

    def _imported(self, module: str, name: str) -> Any:
        is_theirs = names.is_llama_index(module) and not self._is_own(f"{module}.{name}")
        place = names.new_place(module, name) if is_theirs else None
        home, name = place or (module, name)
        if home.partition(".")[0] == "treadle":
            try:
                return surface.value_of(getattr(import_module(home), name, None))
            except (MissingExtraError, ImportError):
                return None
        if is_theirs and not place:
            return _Theirs(name) if name[:1].isupper() else _Module(f"{module}.{name}")
        return None

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            self._known[alias.asname or top] = _Module(alias.name if alias.asname else top)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in node.names:
            module = "." * node.level + (node.module or "")
            self._known[alias.asname or alias.name] = self._imported(module, alias.name)

    def _bind(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Attribute):
            self.visit(target)
        if isinstance(target, ast.Name | ast.Attribute):
            path = ast.unparse(target)
            is_shared = path.startswith("self.") and self._known.parents.maps[0]  # by the methods
            (self._known.parents if is_shared else self._known)[path] = value
        elif isinstance(target, ast.Tuple | ast.List):
            for part in target.elts:
                self._bind(part, None)
        else:
            self.visit(target)

    def _hinted(self, hint: ast.expr | None) -> Any:
        match hint:
            case ast.Subscript(value=ast.Name(id="Optional"), slice=inner):
                return self._hinted(inner)
            case ast.Subscript(value=ast.Name(id="list" | "List" | "Sequence"), slice=inner):
                return Items(self._hinted(inner))
            case ast.Subscript(value=inner) | ast.BinOp(left=inner, right=ast.Constant(value=None)):
                return self._hinted(inner)
            case ast.Name() | ast.Attribute():
                kind = self.visit(hint)
                kind = kind.base if isinstance(kind, _Subclass) else kind
                return Instance((kind,)) if isinstance(kind, type) else None
        return None

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self._bind(target, value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        value = node.value and self.visit(node.value)
        self._bind(node.target, value or self._hinted(node.annotation))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self._bind(node.target, value := self.visit(node.value))
        return value

    def visit_withitem(self, node: ast.withitem) -> None:
        self.visit(node.context_expr)
        if node.optional_vars:
            self._bind(node.optional_vars, None)

    def visit_For(self, node: ast.For | ast.AsyncFor | ast.comprehension) -> None:
        match node.iter, node.target:
            case ast.Call(func=ast.Name(id="enumerate"), args=[source, *_]), ast.Tuple([_, target]):
                pass
            case source, target:
                pass
        items = self.visit(source)
        self._bind(target, items.item if isinstance(items, Items) else None)
        for part in node.ifs if isinstance(node, ast.comprehension) else node.body + node.orelse:
            self.visit(part)

    visit_AsyncFor = visit_comprehension = visit_For

    def visit_ListComp(self, node: Any) -> Any:
        self._known = self._known.new_child()
        parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        *_, item = map(self.visit, [*node.generators, *parts])
        self._known = self._known.parents
        return Items(item) if isinstance(node, ast.ListComp) else None

    visit_GeneratorExp = visit_SetComp = visit_DictComp = visit_ListComp

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        is_and = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
        test = vars(node.test)["values"][0] if is_and else node.test
        operand = test.operand if isinstance(test, ast.UnaryOp) else test
        narrowed = {}
        match operand:
            case ast.Call(func=ast.Name(id="isinstance"), args=[subject, hint]):
                narrowed = {ast.unparse(subject): self._hinted(hint)}
        before, endings = dict(self._known.maps[0]), []
        for branch, holds in (node.body, operand is test), (node.orelse, operand is not test):
            self._known.maps[0] = before | (narrowed if holds else {})
            for part in branch:
                self.visit(part)
            if not (branch and isinstance(branch[-1], ast.Raise | ast.Return | ast.Continue)):
                endings.append(self._known.maps[0])
        paths = {path for ending in endings for path in ending}
        self._known.maps[0] = before | {
            path: _merged([ending.get(path, self._known.parents.get(path)) for ending in endings])
            for path in paths
        }

    def visit_ExceptHandler(self, node: ast.ExceptHandler | ast.MatchAs | ast.MatchStar) -> None:
        self._known[node.name or ""] = None
        self.generic_visit(node)

    visit_MatchAs = visit_MatchStar = visit_ExceptHandler

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> None:
        given = [each for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        scope = {
            each.arg: self._hinted(each.annotation)
            for each in given
            if each.arg not in ("self", "cls")
        }
        for default in filter(None, [*node.args.defaults, *node.args.kw_defaults]):
            self.visit(default)
        self._known = self._known.new_child(scope | {"return": []})
        for part in (
            [node.body] if isinstance(node, ast.Lambda) else node.decorator_list + node.body
        ):
            self.visit(part)
        returned, self._known = self._known["return"], self._known.parents
        if not isinstance(node, ast.Lambda):
            self._known[node.name] = _Function(
                self._hinted(node.returns) or surface.either(returned)
            )

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_Return(self, node: ast.Return) -> None:
        if node.value and ast.unparse(node.value) != "None":
            self._known.get("return", []).append(self.visit(node.value))

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        bases = [
            self.visit(getattr(b, "value", b) if hasattr(b, "slice") else b) for b in node.bases
        ]
        base = bases[0] if len(bases) == 1 else None
        has_constructor = any(getattr(part, "name", "") == "__init__" for part in node.body)
        has_constructor |= bool(node.decorator_list)  # such as `dataclass`
        own = _Subclass(base, has_constructor) if isinstance(base, type) else None
        self._known = self._known.new_child(
            {"self": own and Instance((own.base,)), "cls": own, "super": base}
        )
        for part in node.body:
            self.visit(part)
        self._known = self._known.parents
        self._known[node.name] = own

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str) and (file := _STORAGE_FILE.search(node.value[-200:])):
            self.found.add(Misuse(node.lineno, "", file[0], "storage"))

    def visit_Name(self, node: ast.Name) -> Any:
        return self._known.get(node.id)

    def visit_Await(self, node: ast.Await) -> Any:
        value = self.visit(node.value)
        return Instance((treadle.AgentOutput,)) if value == _AgentRun() else surface.awaited(value)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        items, _ = self.visit(node.value), self.visit(node.slice)
        if not isinstance(items, Items):
            return None
        return items if isinstance(node.slice, ast.Slice) else items.item

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner, name = self.visit(node.value), node.attr
        if isinstance(owner, _Module):
            return self._imported(owner.path, name)
        if isinstance(owner, _Theirs):
            return owner
        owner = Instance((treadle.WorkflowHandler,)) if owner == _AgentRun() else owner
        if owner is None and name in ("as_query_engine", "as_chat_engine"):  # only an index has one
            owner = Instance((treadle.BaseIndex,))
        value = None
        if isinstance(owner, Instance | type):
            is_exact = isinstance(owner, type) or getattr(node.value, "id", "") == "self"
            has_it, value = surface.attribute(owner, name, is_exact=is_exact)
            is_private = name.startswith("_") and not (
                name.endswith("__") or isinstance(value, Method)
            )
            if isinstance(node.ctx, ast.Store) and getattr(owner, "is_of_the_program", False):
                self._defined.add(name)
            if name not in self._defined and (is_private or not has_it):
                self._note(node, owner, name, "private" if has_it else "attribute")
        return self._known.get(ast.unparse(node)) or value

    def visit_Call(self, node: ast.Call) -> Any:
        match node.func:
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr="__init__"):
                called, is_open = self._known.get("super"), True
            case _:
                called, is_open = self.visit(node.func), False
        given = [self.visit(each) for each in [*node.args, *(k.value for k in node.keywords)]]
        if isinstance(called, _Function):
            return called.result
        if isinstance(called, _Theirs):
            for value in (each.item if isinstance(each, Items) else each for each in given):
                if isinstance(value, Instance) and not issubclass(value.classes[0], str):
                    self.found.add(Misuse(node.lineno, called.name, _name_of(value), "mixed"))
            return None
        if isinstance(called, _Subclass):
            if not called.has_constructor:
                self._check_keywords(node, called.base, is_open=True)
            return Instance((called.base,), is_of_the_program=True)
        self._check_keywords(node, called, is_open=is_open)
        is_run = isinstance(called, Method) and called.function.__qualname__ == "AgentLoop.run"
        return _AgentRun() if is_run else surface.result_of(called)

    def _check_keywords(self, node: ast.Call, called: Any, *, is_open: bool) -> None:
        taken = surface.keywords_of(called)
        for keyword in node.keywords:
            name, value = keyword.arg, getattr(keyword.value, "value", None)
            if name is None or taken is None:
                continue
            if name not in taken and not (
                is_open and name in self._defined and _has_fields(called)
            ):
                self._note(keyword, called, name, "keyword")
            elif isinstance(value, str) and value not in _MODES.get(name, [value]):
                self.found.add(Misuse(keyword.lineno, name, repr(value), "value"))

    def visit_List(self, node: ast.List) -> Any:
        return Items(surface.either([*map(self.visit, node.elts)]))

    def _note(self, node: ast.expr | ast.keyword, owner: Any, name: str, kind: Kind) -> None:
        line = node.lineno if isinstance(node, ast.keyword) else node.end_lineno or node.lineno
        self.found.add(Misuse(line, _name_of(owner), name, kind))


def _merged(values: list[Any]) -> Any:
    """What is known of a name after branches that each left it one of these."""
    return values[0] if all(each == values[0] for each in values) else surface.either(values)


def _has_fields(kind: Any) -> bool:
    """Whether the attributes that a subclass declares are keywords of its constructor."""
    return isinstance(kind, type) and issubclass(kind, surface.WITH_FIELDS)


def _name_of(value: Instance | Method | type) -> str:
    if isinstance(value, Method):
        return (f"{_name_of(value.owner)}." if value.owner else "") + value.function.__name__
    return (value if isinstance(value, type) else value.classes[0]).__name__.lstrip("_")
