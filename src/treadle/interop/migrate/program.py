"""A parsed program: where its nodes are in the text, what it imports, and where it uses that."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TypeVar

import libcst as cst
from libcst import metadata
from libcst.helpers import get_full_name_for_node

from treadle.support.errors import InputError

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 500
NEWLINE = re.compile(r"\r\n?|\n")

ImportNode = cst.Import | cst.ImportFrom
Node = TypeVar("Node", bound=cst.CSTNode)


@dataclass(frozen=True)
class Step:
    """One name of a dotted use, such as `b` in `a.b.c`, with the extent of `a.b`."""

    name: str
    start: int
    end: int
    node: cst.CSTNode | None  # none inside a quoted annotation


Use = list[Step]


@dataclass
class Binding:
    """A name that an import gives the program."""

    statement: ImportNode
    alias: cst.ImportAlias
    path: str  # in full, as imported
    uses: list[Use] = field(default_factory=list)

    @property
    def is_dotted(self) -> bool:
        """Whether this is `import a.b`, whose uses spell out the whole path."""
        return isinstance(self.statement, cst.Import) and self.alias.asname is None

    @property
    def name(self) -> str:
        return self.alias.evaluated_alias or self.alias.evaluated_name.partition(".")[0]


def lines_of(text: str) -> list[str]:
    """Lines with their endings. `splitlines` would also break at characters that Python doesn't."""
    return re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)


def parse(text: str) -> cst.Module:
    """The syntax tree of `text`, or an `InputError` that says why it has none."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"it has over {MAX_CHARACTERS:,} characters of code")
    text, where = NEWLINE.sub("\n", text), ""
    try:  # Python's parser goes first: libcst's crashes on deep nesting, and is vague about lines
        with warnings.catch_warnings(action="ignore"):
            too_deep = _is_too_deep(ast.parse(text))
    except (RecursionError, MemoryError):
        too_deep = True
    except (SyntaxError, ValueError) as error:  # it may only be newer syntax, which libcst reads
        too_deep, where = "too many" in str(error), f": {error}".replace("<unknown>, ", "")
    if too_deep:
        raise InputError("it is nested too deeply")
    try:
        return cst.parse_module(text)
    except (cst.ParserSyntaxError, cst.CSTValidationError, cst.CSTLogicError):
        raise InputError(f"it is not valid Python{where}") from None


def _is_too_deep(tree: ast.AST) -> bool:
    level = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    return bool(level)


def module_of(statement: cst.ImportFrom) -> str:
    """The module that a statement imports from, with the dots of a relative import."""
    name = get_full_name_for_node(statement.module) if statement.module else ""
    return f"{'.' * len(statement.relative)}{name}"


class Program:
    """Source text, with its tree and scopes."""

    def __init__(self, text: str) -> None:
        self.text, self.tree = text, parse(text)
        wrapper = metadata.MetadataWrapper(self.tree, unsafe_skip_copy=True)
        self._positions = wrapper.resolve(metadata.PositionProvider)
        self._parents = wrapper.resolve(metadata.ParentNodeProvider)
        self._scopes = wrapper.resolve(metadata.ScopeProvider)
        self._nodes = sorted(filter(self._positions.__contains__, self._parents), key=self._place)
        self._lines, self._printed = lines_of(text), lines_of(self.tree.code)
        self._starts = [0, *accumulate(map(len, self._lines))]
        scopes = {scope for scope in self._scopes.values() if scope}
        self._accesses = [access for scope in scopes for access in scope.accesses]
        self._access_at: dict[cst.CSTNode, metadata.Access] = {a.node: a for a in self._accesses}

    def find(self, kind: type[Node] | tuple[type[Node], ...]) -> list[Node]:
        """The nodes of a kind, in the order of the text."""
        return [node for node in self._nodes if isinstance(node, kind)]

    def span(self, node: cst.CSTNode) -> tuple[int, int]:
        """The offsets of a node's text."""
        position = self._positions[node]
        return self._offset(position.start), self._offset(position.end)

    def source(self, node: cst.CSTNode) -> str:
        return self.text[slice(*self.span(node))]

    def first_line(self, node: cst.CSTNode) -> tuple[int, str]:
        """The offset and the text of the line on which a node starts."""
        row = self._positions[node].start.line - 1
        return self._starts[row], self._lines[row]

    def newline(self, node: cst.CSTNode) -> str:
        """The line ending in use at a node."""
        found = NEWLINE.search(self.first_line(node)[1]) or NEWLINE.search(self.text)
        return found[0] if found else "\n"

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents[node]

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """What holds a node, from the inside out, short of the module."""
        while (node := self._parents[node]) is not self.tree:
            yield node

    def defines(self, name: str) -> bool:
        """Whether the top level binds this name."""
        scope = self._scopes[self.tree]
        return bool(scope and scope[name])

    def bindings(self) -> dict[ImportNode, list[Binding]]:
        """Each import statement, with the names that it binds; none for a star."""
        found: dict[ImportNode, list[Binding]] = {}
        for statement in (node for node in self._nodes if isinstance(node, ImportNode)):
            prefix = f"{module_of(statement)}." if isinstance(statement, cst.ImportFrom) else ""
            aliases = () if isinstance(statement.names, cst.ImportStar) else statement.names
            found[statement] = [Binding(statement, a, prefix + a.evaluated_name) for a in aliases]
        for access in self._accesses:
            for referent in access.referents:
                if not isinstance(referent, metadata.ImportAssignment):
                    continue
                assert isinstance(referent.node, ImportNode)
                for binding in found[referent.node]:
                    bound = binding.path if binding.is_dotted else binding.name
                    if f"{bound}.".startswith(f"{referent.name}."):
                        binding.uses += self._uses(access.node, binding.name)
        return found

    def unbound(self) -> dict[str, list[Use]]:
        """The uses of names that only a star import can have given."""
        found: dict[str, list[Use]] = {}
        for access in self._accesses:
            if isinstance(access.node, cst.Name) and not access.referents:
                name = access.node.value
                found.setdefault(name, []).extend(self._uses(access.node, name))
        return dict(sorted(found.items()))

    def uses_of_class(self, definition: cst.ClassDef) -> list[Use]:
        scope, name = self._scopes[definition], definition.name.value
        accesses = {access for each in scope[name] for access in each.references} if scope else ()
        uses = [use for access in accesses for use in self._uses(access.node, name)]
        return [use for use in uses if self.definition(use) is definition]

    def definition(self, use: Use) -> cst.CSTNode | None:
        """The import, class or function that a use means. Notebooks bind one name many times."""
        nodes = [step.node for step in use if step.node]
        access = next((self._access_at[node] for node in nodes if node in self._access_at), None)
        candidates = [
            referent.node
            for referent in (access.referents if access else ())
            if isinstance(referent, metadata.Assignment)
            and isinstance(referent.node, ImportNode | cst.ClassDef | cst.FunctionDef)
        ]
        earlier = [node for node in candidates if self._place(node) < self._place(nodes[0])]
        return max(earlier or candidates, key=self._place, default=None)

    def _uses(self, node: cst.CSTNode, name: str) -> list[Use]:
        if isinstance(node, cst.BaseString):
            chains = re.compile(rf"(?<![\w.]){name}\b(\.\w+)*").finditer(
                self.text, *self.span(node)
            )
            return [
                [
                    Step(part[0], chain.start(), chain.start() + part.end(), None)
                    for part in re.finditer(r"\w+", chain[0])
                ]
                for chain in chains
            ]
        while isinstance(node, cst.Attribute):
            node = node.value
        use = [Step(name, *self.span(node), node)]
        while isinstance(parent := self.parent(node), cst.Attribute) and parent.value is node:
            node = parent
            use.append(Step(parent.attr.value, *self.span(node), node))
        return [use]

    def _place(self, node: cst.CSTNode) -> tuple[int, int]:
        start = self._positions[node].start
        return start.line, start.column

    def _offset(self, position: metadata.CodePosition) -> int:
        """libcst counts in the text as it would print it, which can lack an unusual space."""
        row, column = position.line - 1, position.column
        if self._lines[row][:column] != self._printed[row][:column]:
            raise InputError(f"line {position.line} has spacing that can't be kept; reformat it")
        return self._starts[row] + column
