import ast
import subprocess
import sys
from pathlib import Path
from typing import get_origin

import pytest

import treadle
from tools import pins, reference


def loaded_by(program):
    program = f"import atexit, sys; atexit.register(lambda: print(*sys.modules))\n{program}"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    return set(printed.splitlines()[-1].split())


def test_every_public_name_loads_and_has_a_docstring():
    values = {name: getattr(treadle, name) for name in treadle.__all__}
    assert [
        name for name, value in values.items() if not (value.__doc__ or get_origin(value))
    ] == []


def test_type_checkers_see_the_same_names():
    tree = ast.parse(Path(treadle.__file__).with_suffix(".pyi").read_text())
    imported = [node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)]
    assert sorted(filter(None, imported)) == treadle.__all__


def test_importing_the_engine_loads_nothing_heavy():
    loaded = loaded_by("from treadle import Workflow, step")
    assert {"pydantic", "numpy", "sqlite3", "typer"}.isdisjoint(loaded)


@pytest.mark.parametrize("command", [[], ["research"], ["serve"], ["migrate"], ["packs", "run"]])
def test_help_loads_no_library_but_the_command_lines_own(command):
    program = f"from treadle.cli import main; sys.argv[1:] = {[*command, '--help']}; main()"
    loaded = loaded_by(program)
    of_any_command = loaded_by("import typer; typer.run(lambda count=1: None)")
    libraries = {name.split(".")[0] for name in loaded} - sys.stdlib_module_names
    assert libraries - of_any_command == {"treadle"}
    layers = {name.split(".")[1] for name in loaded if name.startswith("treadle.")}
    assert layers <= {"cli", "support"}


def test_released_names_signatures_commands_and_routes_still_work():
    assert list(pins.breaks(pins.pinned(), pins.current())) == []


def test_all_that_is_public_is_pinned():
    assert pins.current() == pins.pinned(), "If it is meant: uv run python -m tools.pins"


@pytest.mark.parametrize(
    ("after", "is_a_break"),
    [
        ("1:a! 2:b=1 c=None", False),
        ("1:a=0 2:b=1", False),
        ("1:a! 2:b=1 c!", True),
        ("1:a! 2:b=2", True),
        ("1:a! b=1", True),
        ("1:a! 2:c=1 3:b=1", True),
    ],
)
def test_the_pins_tell_a_break_from_an_addition(after, is_a_break):
    assert any(pins.breaks({"f": ["1:a!", "2:b=1"]}, {"f": after.split()})) == is_a_break


def test_the_api_reference_is_current():
    written = {page.name: page.read_text("utf-8") for page in reference.FOLDER.iterdir()}
    assert written == reference.pages(), "Run: uv run python -m tools.reference"
