"""How `treadle migrate` finds, reads, reports and saves files and notebooks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from treadle.cli import app
from treadle.support.errors import InputError

OLD, NEW = "from workflows import step\n", "from treadle import step\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".git").mkdir()


def save(name, content=OLD):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def migrate(*arguments, code=0):
    done = CliRunner().invoke(app, ["migrate", *arguments], catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done


def notebook(*sources, as_lines=True, **layout):
    cells = [{"cell_type": "markdown", "metadata": {}, "source": [OLD]}] + [
        {
            "cell_type": "code",
            "source": source.splitlines(keepends=True) if as_lines else source,
            "metadata": {"source": OLD, "scale": 1.0},
            "outputs": [{"output_type": "stream", "text": [OLD, "é"]}],
        }
        for source in sources
    ]
    return json.dumps({"metadata": {}, "cells": cells, "nbformat": 4}, **{"indent": 1} | layout)


def test_the_diff_is_shown_and_nothing_is_written_without_the_flag():
    source = "import os\nfrom llama_index.core import Document, TreeIndex\n"
    path = save("app.py", source)
    done = migrate("app.py")
    assert done.stdout == (
        "--- app.py\n+++ app.py\n@@ -1,2 +1,3 @@\n import os\n"
        "-from llama_index.core import Document, TreeIndex\n"
        "+from llama_index.core import TreeIndex\n+from treadle import Document\n\n"
        "app.py:2: treadle has no TreeIndex, so it is still imported from llama_index.core.\n"
    )
    note, summary = done.stderr.splitlines()
    assert "default models are local" in note
    assert summary == "Would change 1 of 1 file. Add --write to save the changes."
    assert path.read_text() == source


def test_a_folder_is_searched_for_the_user_s_own_files():
    ours = ["a.py", "b/c.pyi", "env/d.py"]
    others = [".venv/a.py", "v/a.py", "x/site-packages/a.py", ".ipynb_checkpoints/a.py", "a.txt"]
    for name in [*ours, *others, "v/pyvenv.cfg"]:
        save(name)
    Path("link.py").symlink_to("v/a.py")
    report = json.loads(migrate(".", "a.py", "--write", "--json").stdout)
    assert [row["file"] for row in report["changed"]] == ours
    assert {Path(name).read_text() for name in ours} == {NEW}
    assert {Path(name).read_text() for name in others} == {OLD}


@pytest.mark.parametrize(
    ("files", "is_own"),
    [
        (["workflows.py"], True),
        (["workflows/__init__.py"], True),
        (["src/workflows/__init__.py"], True),
        (["workflows/step.py"], True),
        (["workflows/billing.py"], False),
        (["app/__init__.py", "app/workflows.py"], False),
    ],
)
def test_a_project_s_own_workflows_package_is_left_alone(files, is_own):
    for name in files:
        save(name, "")
    path = save("app/main.py")
    migrate("app/main.py", "--write")
    assert path.read_text() == (OLD if is_own else NEW)


@pytest.mark.parametrize(
    ("header", "encoding", "newline"),
    [("", "utf-8-sig", "\r\n"), ("# coding: cp1252\n", "cp1252", "\n"), ("", "utf-8", "\r")],
)
def test_encoding_line_endings_mode_and_links_are_kept(header, encoding, newline):
    def saved(imports):
        text = f"{header}x = 'Café – 5 €'\n\f\n{imports}\n".replace("\n", newline)
        return f"{text}y = 1 \r\nz = 2".encode(encoding)

    path = save("real/tool", saved("from llama_index.core import Document, TreeIndex"))
    path.chmod(0o750)
    Path("tool").symlink_to(path)
    migrate("tool", "--write")
    assert path.read_bytes() == saved(
        "from llama_index.core import TreeIndex\nfrom treadle import Document"
    )
    assert (path.stat().st_mode & 0o777, list(path.parent.iterdir())) == (0o750, [path])


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("a.py", f"{OLD}\nprint 1\n", "(line 3)"),
        ("a.py", OLD.encode() + b"\n\n'\xe9'", "neither UTF-8"),
        ("a.py", f"{OLD}\0", "not valid Python"),
        ("a.py", OLD + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("a.py", OLD + "1+" * 20_000 + "1", "nested too deeply"),
        ("a.py", OLD + "#" * 1_000_000, "over 1,000,000 characters"),
        ("a.py", f"\f{OLD}", "line 1 has spacing"),
        ("a.ipynb", notebook(OLD)[:-9], "not valid JSON"),
        ("a.ipynb", '{"worksheets": ["workflows"]}', "not a notebook in format 4"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_file_that_cannot_be_migrated_is_named_and_the_rest_go_on(name, content, why):
    before, good = save(name, content).read_bytes(), save("b.py")
    told = migrate(".", "--write", code=1).stderr
    assert f"Skipped {name}: " in told
    assert why in told
    assert (Path(name).read_bytes(), good.read_text()) == (before, NEW)


@pytest.mark.parametrize("path", ["nowhere", "", "notes.txt"])
def test_a_wrong_path_is_refused_before_anything_is_written(path):
    good, _ = save("a.py"), save("notes.txt")
    with pytest.raises(InputError, match=r"no file or folder|not a Python file"):
        migrate("a.py", path, "--write")
    assert good.read_text() == OLD


def test_text_from_a_file_cannot_steer_the_terminal():
    save("\x1b[2J.py", f"# \x1b]0;title\x07\n{OLD}")
    shown = migrate(".").stdout
    assert "\x1b" not in shown
    assert r"# \x1b]0;title\x07" in shown


@pytest.mark.parametrize(
    "layout",
    [{}, {"indent": None}, {"indent": "\t", "ensure_ascii": False}, {"as_lines": False}],
    ids=str,
)
def test_a_notebook_changes_only_in_its_code(layout):
    groq = "from llama_index.llms.groq import Groq"
    cells = [
        ("%pip install llama-index \\\n  it's\n!ls (\npip install x\nstep?", None),
        (f"files = !ls\nif files:\n    %cd é\n{OLD}await step()", (OLD, NEW)),
        (f"%%bash\n{OLD}", None),
        (f"%%time\n{OLD}", (OLD, NEW)),
        (f"x = '''\n%s'''; y = (1\n% 2\n!= 3)\n{OLD}", (OLD, NEW)),
        (groq, (groq, f"{groq}\nfrom treadle import from_llama_index")),
        ("%time llm = Groq()", ("Groq()", "from_llama_index(Groq())")),
        ("import workflows", ("workflows", "treadle")),
        ("workflows.Context", ("workflows", "treadle")),
        (f"%%writefile a.py\n{OLD}Groq()", (OLD, NEW)),
        ("", None),
    ]
    path = save("a.ipynb", notebook(*(source for source, _ in cells), **layout))
    migrate(".", "--write")
    expected = [source.replace(*change) if change else source for source, change in cells]
    assert path.read_text() == notebook(*expected, **layout)
    assert migrate(".", "--write").stderr == "Changed 0 of 1 file.\n"


@pytest.mark.parametrize("language", ["Python", "python3"])
def test_a_kernel_s_language_may_be_spelled_in_other_ways(language):
    kernel = {"metadata": {"kernelspec": {"language": language}}}
    save("a.ipynb", json.dumps(json.loads(notebook(OLD)) | kernel))
    assert f"+{NEW}" in migrate(".").stdout


@pytest.mark.parametrize(
    ("module", "name", "instead"),
    [
        ("core", "SimpleKeywordTableIndex", 'vector_store_query_mode="keyword"'),
        ("agent.openai", "OpenAIAgent", "Use FunctionAgent"),
        ("core.agent.react", "ReActChatFormatter", "Use ReActAgent"),
        ("core.chat_engine", "ContextChatEngine", "as_chat_engine"),
        ("core.instrumentation", "get_dispatcher", "OpenTelemetryHandler"),
        ("core.node_parser", "SemanticSplitterNodeParser", "LlamaIndex's own parts"),
    ],
)
def test_a_name_that_is_often_missed_comes_with_what_to_use(module, name, instead):
    save("app.py", f"from llama_index.{module} import {name}\n")
    assert instead in migrate(".").stdout


def test_a_migrated_program_keeps_llama_index_s_splitter_postprocessor_and_react_prompt():
    pytest.importorskip("llama_index.core")
    save(
        "app.py",
        """\
from llama_index.core import Document, MockEmbedding, VectorStoreIndex
from llama_index.core.agent.react import ReActChatFormatter
from llama_index.core.node_parser import JSONNodeParser
from llama_index.core.postprocessor import MetadataReplacementPostProcessor
from llama_index.core.tools import FunctionTool

guide = Document(text='[{"tides": 2}, {"fees": 0}]', metadata={"gist": "Harbour"})
index = VectorStoreIndex.from_documents(
    [guide], transformations=[JSONNodeParser()], embed_model=MockEmbedding(4)
)
hits = MetadataReplacementPostProcessor("gist").postprocess_nodes(
    index.as_retriever().retrieve("tides")
)
assert [hit.text for hit in hits] == ["Harbour", "Harbour"]

def moor(berth: int):
    "Book a berth."

[header] = ReActChatFormatter.from_defaults().format([FunctionTool.from_defaults(moor)], [])
assert '"berth": {' in header.content
""",
    )
    assert migrate(".", "--write").stdout.count("go through from_llama_index") == 2
    subprocess.run([sys.executable, "app.py"], check=True)


def test_a_notebook_is_reported_by_cell_and_line():
    broken = f"{OLD}def"
    path = save("a.ipynb", notebook("!ls\nfrom llama_index.core import TreeIndex", broken, OLD))
    done = migrate(".", "--write", code=1)
    assert "--- a.ipynb, cell 4\n" in done.stdout
    assert "a.ipynb, cell 2, line 2: treadle has no TreeIndex" in done.stdout
    assert "Skipped a.ipynb, cell 3: it is not valid Python" in done.stderr
    assert json.loads(path.read_text())["cells"][3]["source"] == [NEW]


def test_a_migrated_program_gives_what_it_gave_on_llama_index():
    save(
        "app.py",
        """
import asyncio
import workflows.events as events
from llama_index.core.llms import MockLLM
from llama_index.core.workflow import Workflow, step

class Echo(Workflow):
    @step
    async def ask(self, ev: events.StartEvent) -> events.StopEvent:
        return events.StopEvent(result=await MockLLM(max_tokens=2).acomplete(ev.text))

async def main():
    print(await Echo().run(text="tide"), Echo.__base__.__module__.split(".")[0])

asyncio.run(main())
""",
    )
    assert subprocess.check_output([sys.executable, "app.py"]) == b"text text workflows\n"
    migrate(".", "--write")
    assert subprocess.check_output([sys.executable, "app.py"]) == b"text text treadle\n"


def test_without_libcst_help_works_and_the_command_says_what_to_install():
    def run(*arguments):
        program = "import sys; sys.modules['libcst'] = None; from treadle.cli import main; main()"
        command = [sys.executable, "-c", program, "migrate", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    assert "--write" in run("--help").stdout
    assert 'pip install ".[migrate]"' in run(".").stderr
