"""The shape of the source, beyond the layers that import-linter holds."""

import ast
from collections import Counter, defaultdict
from pathlib import Path

import grimp

SOURCE = Path(__file__).parents[1] / "src" / "treadle"
FILES = [path for path in SOURCE.rglob("*.py") if "scaffold" not in path.parts]
NOT_OURS = ("_replace", "_asdict", "_context")  # of named tuples, and of asyncio's timers


def test_no_cycle_of_imports_has_more_than_three_files():
    graph = grimp.build_graph("treadle", cache_dir=None)
    direct = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    reached = {}
    for module in direct:
        reached[module], new = set(), direct[module]
        while new:
            reached[module] |= new
            new = set().union(*map(direct.get, new)) - reached[module]
    cycles = [{other for other in reached[module] if module in reached[other]} for module in direct]
    assert [cycle for cycle in cycles if len(cycle) > 3] == []


def test_no_folder_has_more_than_sixteen_modules():
    counts = Counter(path.parent for path in FILES)
    assert {folder: count for folder, count in counts.items() if count > 16} == {}


def test_no_package_touches_the_private_attributes_of_another():
    owners, uses = defaultdict(set), set()
    for path in FILES:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case (
                    ast.FunctionDef(name=name)
                    | ast.AsyncFunctionDef(name=name)
                    | ast.Name(id=name, ctx=ast.Store())
                    | ast.Attribute(ast.Name("self"), name, ast.Store())
                ):
                    owners[name].add(path.parent)
                case ast.Attribute(ast.Name("self" | "cls") | ast.Call(ast.Name("super"))):
                    pass
                case ast.Attribute(attr=name) | ast.alias(name=name):
                    if name.startswith("_") and not (name.endswith("__") or name in NOT_OURS):
                        uses.add((path, name))
    foreign = [use for use in uses if owners[use[1]] and use[0].parent not in owners[use[1]]]
    assert foreign == []
