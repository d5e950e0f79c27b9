"""What `treadle migrate` makes of a program's text."""

import importlib
import json
from textwrap import dedent

import pytest
from typer.testing import CliRunner

import treadle
from treadle.cli import app

WRAPPER = "from treadle import from_llama_index"
GROQ = "from llama_index.llms.groq import Groq"


@pytest.fixture
def migrate(tmp_path):
    """Gives a program's new text, and what is left in it. A second pass must change nothing."""

    def run(source):
        (tmp_path / ".git").mkdir(exist_ok=True)
        path = tmp_path / "app.py"
        path.write_text(dedent(source))
        reports = []
        for _ in range(2):
            done = CliRunner().invoke(
                app, ["migrate", str(path), "--write", "--json"], None, {}, False
            )
            reports.append(json.loads(done.stdout))
        assert reports[0]["failed"] == reports[1]["changed"] == []
        left = [(row["line"], row["name"], row["reason"]) for row in reports[0]["left"]]
        return path.read_text(), left

    return run


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("from workflows import Workflow,step  # ok", "from treadle import Workflow,step  # ok"),
        ("from workflows.events import Event as E", "from treadle import Event as E"),
        ("from llama_index.core.agent.workflow import ToolCall", "from treadle import ToolCall"),
        ("from llama_index.llms.openai import OpenAI", "from treadle import OpenAI"),
        ("from llama_index.tools.mcp import McpToolSpec", "from treadle import McpToolSpec"),
        ("from llama_index import Document", "from treadle import Document"),
        (
            "from llama_index.llms import OpenAI, ChatMessage",
            "from treadle import OpenAI, ChatMessage",
        ),
        ("from llama_index.llms.base import ChatMessage", "from treadle import ChatMessage"),
        ("from llama_index.legacy.schema import TextNode", "from treadle import TextNode"),
        ("from workflows.server import WorkflowServer", "from treadle import WorkflowServer"),
        ("from llama_agents.server import WorkflowServer", "from treadle import WorkflowServer"),
        (
            "from workflows.retry_policy import retry_policy",
            "from treadle.retry import retry_policy",
        ),
        ("from workflows.retry_policy import RetryInfo", "from treadle import RetryInfo"),
        (
            "from workflows.testing import WorkflowTestRunner",
            "from treadle.testing import WorkflowTestRunner",
        ),
        (
            "from llama_index.core import ListIndex, GPTVectorStoreIndex as V",
            "from treadle import SummaryIndex as ListIndex, VectorStoreIndex as V",
        ),
        (
            "from llama_index.core.bridge.pydantic import Field, FieldInfo",
            "from pydantic import Field\nfrom pydantic.fields import FieldInfo",
        ),
        ("from workflows \\\n  import step", "from treadle \\\n  import step"),
        ("é = 1; from workflows import step; y = 2", "é = 1; from treadle import step; y = 2"),
        (
            "from workflows import (  # a\n  # b\n  step ,  # c\n\n  Workflow)",
            "from treadle import (  # a\n  # b\n  step ,  # c\n\n  Workflow)",
        ),
        (
            "def f():\n\ttry:\n\t\tfrom workflows import step\n\texcept ImportError : pass",
            "def f():\n\ttry:\n\t\tfrom treadle import step\n\texcept ImportError : pass",
        ),
        (
            "import llama_index.core as li\nli.Settings.llm, li.workflow.events.Event",
            "import treadle as li\nli.Settings.llm, li.Event",
        ),
        (
            "import llama_index.core\nimport llama_index.llms.openai\n"
            "llama_index.core.Settings.llm = llama_index.llms.openai.OpenAI",
            "import treadle\nimport treadle\ntreadle.Settings.llm = treadle.OpenAI",
        ),
        (
            "import os, workflows\nworkflows.step, workflows.retry_policy.wait_fixed(1)",
            "import os\nimport treadle\nimport treadle.retry\n"
            "treadle.step, treadle.retry.wait_fixed(1)",
        ),
        (
            "from llama_index.core import workflow, Settings\nworkflow.step",
            "from treadle import Settings\nimport treadle as workflow\nworkflow.step",
        ),
        (
            "from workflows import retry_policy\nretry_policy.retry_policy()",
            "import treadle.retry as retry_policy\nretry_policy.retry_policy()",
        ),
        (
            "import workflows\ndef f(c: 'list[workflows.Context]', workflows=1): workflows.step",
            "import treadle\ndef f(c: 'list[treadle.Context]', workflows=1): workflows.step",
        ),
        (
            "from llama_index.core.workflow import *\nclass A(Event): ...\nprint(step, __name__)",
            "from treadle import Event, step\nclass A(Event): ...\nprint(step, __name__)",
        ),
    ],
)
def test_an_import_moves_and_then_runs(migrate, old, new):
    assert migrate(old) == (new, [])
    exec(new, {"__name__": "app"})


@pytest.mark.parametrize(
    "source",
    [
        "from .workflows import Workflow",
        "from . import workflows",
        "from app.workflows import Workflow",
        "from workflows.billing import Workflow",
        "import workflows_extra, llama_index_helpers",
        "text = 'from workflows import step'  # from workflows import step",
        "type Newer[T] = list[T]  # workflows",
    ],
)
def test_other_code_is_left_alone(migrate, source):
    assert migrate(source) == (source, [])


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("llama_index.core", "TreeIndex"),
        ("llama_index.core", "set_global_handler"),
        ("llama_index.core.bridge.langchain", "Document"),
        ("llama_index.bridge.langchain", "OpenAI"),
        ("llama_index.core.instrumentation.events", "Event"),
        ("llama_index.core.chat_engine.utils", "get_response_synthesizer"),
        ("llama_index.llms.openai.utils", "ToolCall"),
        ("llama_index.readers.docx", "Document"),
        ("llama_index.packs.other", "Citation"),
        ("workflows.client", "WorkflowClient"),
        ("llama_index.core.node_parser", "HierarchicalNodeParser"),
        ("llama_index.postprocessor.rankgpt_rerank", "RankGPTRerank"),
    ],
)
def test_a_name_that_treadle_lacks_or_uses_for_something_else_is_listed(migrate, module, name):
    source = f"\nfrom {module} import {name}\n{name}()\n"
    assert migrate(source) == (source, [(2, name, "missing")])


@pytest.mark.parametrize("module", ["llama_index.core", "llama_index.core.workflow", "workflows"])
def test_every_name_that_treadle_shares_with_the_real_package_moves(migrate, module):
    shared = ", ".join(sorted({*importlib.import_module(module).__all__} & {*treadle.__all__}))
    assert migrate(f"from {module} import {shared}") == (f"from treadle import {shared}", [])


def test_a_split_import_keeps_each_comment_with_its_name(migrate):
    new, left = migrate("""\
        if TYPE_CHECKING:
          from llama_index.core import (  # noqa: F401
            # the data
            Document,  # one file
            TreeIndex as Tree,  # rare
            Settings, SQLDatabase
            # more to come
          )
        """)
    assert new == dedent("""\
        if TYPE_CHECKING:
          from llama_index.core import (  # noqa: F401
            TreeIndex as Tree,  # rare
            SQLDatabase,
            # more to come
          )
          from treadle import (  # noqa: F401
            # the data
            Document,  # one file
            Settings,
          )
        """)
    assert left == [(3, "TreeIndex", "missing"), (4, "SQLDatabase", "missing")]


@pytest.mark.parametrize(
    ("around", "between"),
    [("{}  # why", "\n"), ("{}  # noqa", "  # noqa\n"), ("if x: {}", "; "), ("x = 1; {}", "; ")],
)
def test_a_split_import_fits_its_line(migrate, around, between):
    new, _ = migrate(around.format("from llama_index.core import Document, TreeIndex"))
    parts = ["from llama_index.core import TreeIndex", "from treadle import Document"]
    assert new == around.format(between.join(parts))


def test_a_module_stays_for_the_uses_that_treadle_lacks(migrate):
    assert migrate("import llama_index.core as li\nli.Document\nli.TreeIndex.x()\n") == (
        "import llama_index.core as li\nimport treadle\ntreadle.Document\nli.TreeIndex.x()\n",
        [(4, "TreeIndex", "missing")],
    )


def test_a_star_import_stays_for_the_names_that_treadle_lacks(migrate):
    assert migrate("from llama_index.core import *\nDocument, TreeIndex\n") == (
        "from llama_index.core import *\nfrom treadle import Document\nDocument, TreeIndex\n",
        [(1, "TreeIndex", "missing")],
    )


def test_a_star_import_beside_another_package_s_is_listed(migrate):
    source = "from llama_index.core import *\nfrom docx import *\nDocument()\n"
    assert migrate(source) == (source, [(1, "*", "star")])


def test_a_module_path_in_a_string_is_listed(migrate):
    source = "patch('llama_index.llms.openai.OpenAI')\n"
    assert migrate(source) == (source, [(1, "OpenAI", "string")])


@pytest.mark.parametrize(
    ("module", "built", "rest"),
    [
        ("vector_stores.qdrant", "QdrantVectorStore(\n    client=c,  # ours\n)", ""),
        ("vector_stores.postgres", "PGVectorStore.from_params(port=1)", ".client"),
        ("llms.azure_openai", "AzureOpenAI()", ""),
        ("core.llms", "MockLLM()", ""),
        ("embeddings.cohere", "CohereEmbedding()", ""),
        ("readers.web", "SimpleWebPageReader()", ".load_data(urls)"),
        ("tools.wikipedia", "WikipediaToolSpec()", ""),
        ("tools.wikipedia", "WikipediaToolSpec().to_tool_list(['a'])", "[0]"),
        ("tools.wikipedia", "await WikipediaToolSpec().to_tool_list_async()", ""),
    ],
)
def test_an_integration_object_is_wrapped_where_it_is_built(migrate, module, built, rest):
    name = built.removeprefix("await ").split("(")[0].split(".")[0]
    line = f"from llama_index.{module} import {name}  # theirs"
    assert migrate(f"{line}\nx = {built}{rest}\n") == (
        f"{line}\n{WRAPPER}\nx = from_llama_index({built}){rest}\n",
        [(1, name, "wrapped")],
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            f'"Doc."\nimport os\n\ndef a():\n  {GROQ}\n  Groq()\ndef b():\n  {GROQ} as G\n  G()',
            f'"Doc."\nimport os\n{WRAPPER}\n\ndef a():\n  {GROQ}\n  from_llama_index(Groq())\n'
            f"def b():\n  {GROQ} as G\n  from_llama_index(G())",
        ),
        (
            f"#!/bin/python\n@cache\ndef a():\n  {GROQ}\n  Groq()",
            f"#!/bin/python\n{WRAPPER}\n@cache\ndef a():\n  {GROQ}\n  from_llama_index(Groq())",
        ),
        (f"{GROQ}; Groq()", f"{WRAPPER}\n{GROQ}; from_llama_index(Groq())"),
        (f"{WRAPPER}\n{GROQ}\nGroq()", f"{WRAPPER}\n{GROQ}\nfrom_llama_index(Groq())"),
        (
            "import llama_index.llms.groq as g\ng.Groq()",
            f"import llama_index.llms.groq as g\n{WRAPPER}\nfrom_llama_index(g.Groq())",
        ),
        (
            "from llama_index.llms.groq import *\nGroq()",
            f"from llama_index.llms.groq import *\n{WRAPPER}\nfrom_llama_index(Groq())",
        ),
        (
            f"{GROQ}\nclass Mine(Groq): pass\nMine()",
            f"{GROQ}\n{WRAPPER}\nclass Mine(Groq): pass\nfrom_llama_index(Mine())",
        ),
        (
            f"{GROQ}\nGroq()\nfrom groq import Groq\nGroq()\ndef f(Groq): Groq()",
            f"{GROQ}\n{WRAPPER}\nfrom_llama_index(Groq())\n"
            "from groq import Groq\nGroq()\ndef f(Groq): Groq()",
        ),
    ],
)
def test_the_wrapper_is_imported_once_and_in_time(migrate, old, new):
    assert migrate(old)[0] == new


@pytest.mark.parametrize(
    "source",
    [
        f"{GROQ}\nfrom llama_index.core import TreeIndex\nTreeIndex.from_documents(d, llm=Groq())",
        f"import treadle\n{GROQ}\ntreadle.from_llama_index([Groq()])",
        "from llama_index.vector_stores.opensearch import OpensearchVectorClient as C\nC()",
        "from llama_index.core.vector_stores import VectorStoreInfo as C\nC()",
        "from llama_index.llms import AudioBlock as C\nC()",
    ],
)
def test_what_treadle_will_not_be_given_is_not_wrapped(migrate, source):
    assert migrate(source)[0] == source


def test_uses_that_wrapping_cannot_serve_are_listed(migrate):
    assert migrate(f"{GROQ}\nResource(Groq)\nisinstance(x, (int, Groq))")[1] == [
        (1, "Groq", "unwrapped"),
        (3, "Groq", "isinstance"),
    ]


def test_a_long_prompt_or_chain_of_branches_is_no_obstacle(migrate):
    rest = "\nx = (" + '"line"\n' * 400 + ")\nif a: pass\n" + "elif a: pass\n" * 300
    assert migrate(f"from workflows import step{rest}")[0] == f"from treadle import step{rest}"
