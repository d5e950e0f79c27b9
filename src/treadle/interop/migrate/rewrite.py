"""Decides the edits that move one program to treadle, and notes the names that can't move."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import libcst as cst

from treadle.interop.migrate import integrations, names, statements
from treadle.interop.migrate.names import Place
from treadle.interop.migrate.program import Binding, ImportNode, Program, Use, module_of

# Unbound in the text, yet given by no import.
_IMPLICIT = re.compile(r"_.*|display|get_ipython|In|Out")

Reason = Literal["missing", "wrapped", "unwrapped", "isinstance", "star", "string"]


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Remark(NamedTuple):
    """One of LlamaIndex's names that is still in the program, and why."""

    offset: int
    path: str
    reason: Reason


@dataclass(frozen=True)
class _Reach:
    """What a use of an imported name arrives at: `Event`, for `wf.events.Event.model_fields`."""

    use: Use
    length: int  # how many of the use's steps that takes
    module: str
    name: str

    @property
    def place(self) -> Place | None:
        return names.new_place(self.module, self.name)


def edited(text: str, edits: Iterable[Edit]) -> str:
    """`text` with the edits made. They must be in order, and not overlap."""
    pieces, done = [], 0
    for edit in edits:
        pieces += [text[done : edit.start], edit.text]
        done = edit.end
    return "".join([*pieces, text[done:]])


def rewrite(text: str, is_own: Callable[[str], bool]) -> tuple[list[Edit], list[Remark]]:
    """A program's edits and remarks, in order. `is_own` knows the modules of the user's project."""
    rewriter = _Rewriter(Program(text), is_own)
    rewriter.run()
    # Of insertions at one offset, the one that was made first goes first.
    return sorted(rewriter.edits, key=lambda edit: edit[:2]), sorted(rewriter.remarks)


class _Rewriter:
    def __init__(self, program: Program, is_own: Callable[[str], bool]) -> None:
        self.program, self.is_own = program, is_own
        self.edits: dict[Edit, None] = {}
        self.remarks: set[Remark] = set()
        self.staying: set[cst.CSTNode] = set()  # mentions of what remains LlamaIndex's
        self.built: dict[cst.CSTNode, ImportNode] = {}  # constructions, and their class's import

    def run(self) -> None:
        stars = []
        for statement, bindings in self.program.bindings().items():
            if isinstance(statement, cst.Import):
                self._plain_import(statement, bindings)
            elif bindings:
                self._from_import(statement, bindings)
            else:
                stars.append(statement)
        self._star_imports(stars)
        self._wrap()
        for string in self.program.find(cst.SimpleString):
            if re.fullmatch(r"llama_index(\.\w+)+", string.raw_value):
                self._remark(string, string.raw_value, "string")

    def _is_llama_index(self, path: str, module: str) -> bool:
        return names.is_llama_index(module) and not self.is_own(path)

    def _plain_import(self, statement: cst.Import, bindings: list[Binding]) -> None:
        modules: list[str] = []
        for binding in bindings:
            stays, added = True, list[str]()
            if self._is_llama_index(binding.path, binding.path):
                stays, added = self._module(binding)
            modules += [*([_spelled(binding)] if stays else []), *added]
        kept = [_spelled(binding) for binding in bindings]
        if modules != kept:
            self._replace(statement, [f"import {module}" for module in dict.fromkeys(modules)])

    def _from_import(self, statement: cst.ImportFrom, bindings: list[Binding]) -> None:
        old = module_of(statement)
        groups: dict[str, dict[int, str]] = {old: {}}
        modules: list[str] = []
        for index, binding in enumerate(bindings):
            name, stays = binding.alias.evaluated_name, True
            if not self._is_llama_index(binding.path, old):
                pass
            elif place := names.new_place(old, name):
                groups.setdefault(place.module, {})[index] = _import_as(place.name, binding.name)
                stays = False
            elif name.islower() and any(len(use) > 1 for use in binding.uses):
                stays, added = self._module(binding)
                modules += added
            else:
                uses = [_Reach(use, 1, old, name) for use in binding.uses]
                self._keep(statement, binding.alias, old, name, uses)
            if stays:
                groups[old][index] = _spelled(binding)
        whole = next((module for module in groups if len(groups[module]) == len(bindings)), None)
        if whole is None or modules:
            texts = [
                statements.from_import(self.program, statement, module, group)
                for module, group in groups.items()
                if group
            ]
            self._replace(statement, texts + [f"import {each}" for each in dict.fromkeys(modules)])
        elif whole != old and statement.module:
            self._edit(*self.program.span(statement.module), whole)
            for binding, text in zip(bindings, groups[whole].values(), strict=True):
                spelling = text.partition(" ")[0] if binding.alias.asname else text
                self._edit(*self.program.span(binding.alias.name), spelling)

    def _module(self, binding: Binding) -> tuple[bool, list[str]]:
        """Moves a module's uses. Gives whether its import must stay, and the modules to import."""
        reaches = [_reach(binding, use) for use in binding.uses]
        homes = {place.module for reach in reaches if (place := reach.place)}
        left = [reach for reach in reaches if not reach.place]
        for reach in left:
            at = reach.use[0].node or binding.alias
            self._keep(binding.statement, at, reach.module, reach.name, [reach])
        if not reaches:
            home = names.new_module(binding.path)
            if home is None:
                self._remark(binding.alias, binding.path, "missing")
                return True, []
            homes = {home}
        keeps_name = len(homes) == 1 and not left and not binding.is_dotted
        for reach in reaches:
            if place := reach.place:
                step, owner = reach.use[reach.length - 1], binding.name
                self._edit(
                    step.start, step.end, f"{owner if keeps_name else place.module}.{place.name}"
                )
        if keeps_name:
            return False, [_import_as(homes.pop(), binding.name)]
        return bool(left), sorted(homes)

    def _star_imports(self, stars: list[cst.ImportFrom]) -> None:
        """Imports by name what the program takes from them: treadle's star needs every extra."""
        ours = [star for star in stars if self._is_llama_index(module_of(star), module_of(star))]
        unbound = self.program.unbound() if ours and ours == stars else {}
        unbound = {name: uses for name, uses in unbound.items() if not _IMPLICIT.fullmatch(name)}
        lacking = {
            name: uses
            for name, uses in unbound.items()
            if not any(names.new_place(module_of(star), name) for star in ours)
        }
        moved: set[str] = set()
        for star in ours:
            old, groups = module_of(star), dict[str, list[str]]()
            for name in unbound:
                if place := names.new_place(old, name):
                    if name not in moved or lacking:  # a star that stays would hide the name again
                        groups.setdefault(place.module, []).append(_import_as(place.name, name))
                    moved.add(name)
            texts = [f"from {home} import {', '.join(group)}" for home, group in groups.items()]
            if not unbound:
                self._remark(star, f"{old}.*", "star")
            elif not lacking:
                self._replace(star, texts or ["import treadle"])
            elif texts:
                self._replace(star, [self.program.source(star), *texts])
        for name, uses in lacking.items():
            star = max(ours, key=lambda star: names.is_adaptable(module_of(star), name))
            old = module_of(star)
            self._keep(star, star, old, name, [_Reach(use, 1, old, name) for use in uses])

    def _keep(
        self, statement: ImportNode, at: cst.CSTNode, module: str, name: str, uses: list[_Reach]
    ) -> None:
        """Notes a name that treadle lacks, and where objects are built from it."""
        path = f"{module}.{name}".lstrip(".")
        uses = [each for each in uses if self.program.definition(each.use) in (statement, None)]
        self.staying.update(step.node for each in uses for step in each.use if step.node)
        if not names.is_adaptable(module, name):
            return self._remark(at, path, "missing")
        references = [node for each in uses if (node := each.use[each.length - 1].node)]
        built = [
            node for each in references for node in integrations.constructions(self.program, each)
        ]
        self.built |= dict.fromkeys(built, statement)
        self._remark(at, path, "wrapped" if built else "unwrapped")
        for reference in references:
            if integrations.is_type_check(self.program, reference):
                self._remark(reference, path, "isinstance")

    def _wrap(self) -> None:
        built = [
            node
            for node in self.built
            if integrations.needs_wrapper(self.program, node, self.staying)
        ]
        if built and not self.program.defines(integrations.WRAPPER):
            first = min((self.built[node] for node in built), key=self.program.span)
            offset, text = integrations.wrapper_import(self.program, first)
            self._edit(offset, offset, text)
        for node in built:
            start, end = self.program.span(node)
            self._edit(start, start, f"{integrations.WRAPPER}(")
            self._edit(end, end, ")")

    def _replace(self, statement: ImportNode, texts: list[str]) -> None:
        self._edit(*self.program.span(statement), statements.joined(self.program, statement, texts))

    def _edit(self, start: int, end: int, text: str) -> None:
        self.edits[Edit(start, end, text)] = None

    def _remark(self, node: cst.CSTNode, path: str, reason: Reason) -> None:
        self.remarks.add(Remark(self.program.span(node)[0], path, reason))


def _reach(binding: Binding, use: Use) -> _Reach:
    """Follows a use of a module through its submodules, to the first thing that isn't one."""
    module, _, name = (binding.name if binding.is_dotted else binding.path).rpartition(".")
    length = 1
    for step in use[1:]:
        if length > 1 and (name[0].isupper() or names.new_place(module, name)):
            break
        module, name, length = f"{module}.{name}".lstrip("."), step.name, length + 1
    return _Reach(use, length, module, name)


def _import_as(name: str, bound: str) -> str:
    return name if name == bound else f"{name} as {bound}"


def _spelled(binding: Binding) -> str:
    alias = binding.alias
    return " as ".join(filter(None, (alias.evaluated_name, alias.evaluated_alias)))
