"""`migrate` lists the keywords and attributes that treadle lacks, and none that it has."""

import json
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import llama_index.core as core
from llama_index.core import Settings, SimpleDirectoryReader, VectorStoreIndex
from llama_index.core.agent.workflow import AgentStream, FunctionAgent, ReActAgent
from llama_index.core.node_parser import CodeSplitter, SentenceSplitter
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import BaseRetriever
from llama_index.llms.openai import OpenAI
from llama_index.llms.openai_like import OpenAILike

llm = OpenAI(model="m", logprobs=True)  # OpenAI logprobs keyword
OpenAILike("m", api_key="k", tokenizer="t")  # OpenAILike tokenizer keyword
SentenceSplitter.from_defaults(chunk_size=9, odd=1)  # SentenceSplitter.from_defaults odd keyword
Settings.llm.messages_to_prompt  # LLM messages_to_prompt attribute
Settings.chunksize = 1  # Settings chunksize attribute
core.Document(text="a", doc_id="b", mimetype="c")  # Document mimetype keyword
ReActAgent.from_tools([])  # ReActAgent from_tools attribute
CodeSplitter(Settings.embed_model)  # CodeSplitter BaseEmbedding mixed


def build():
    return VectorStoreIndex.from_documents(SimpleDirectoryReader("d").load_data())


engine = build().as_query_engine(alpha=1, response_mode="odd")  # response_mode 'odd' value
for n, hit in enumerate(engine.query("q").source_nodes):
    print(hit.score, hit.node.metadata.get("a"), hit.node.prev_node)  # TextNode prev_node attribute


def cite(tool):
    engine = tool.query_engine
    if not isinstance(engine, RetrieverQueryEngine):
        raise ValueError(engine.anything)
    engine._node_postprocessors += []  # RetrieverQueryEngine _node_postprocessors private


class Mine(BaseRetriever):
    def __init__(self, index: VectorStoreIndex):
        super().__init__()
        self._index = index

    def _retrieve(self, query):
        print(self._index.summary)  # VectorStoreIndex summary attribute
        return self.object_map  # BaseRetriever object_map attribute


def load(folder, message, other):
    print((folder / "docstore.json").exists())  #  docstore.json storage
    print("tool_calls" in message.additional_kwargs)  # additional_kwargs tool_calls tool_calls
    return other.as_query_engine(output=1)  # BaseIndex.as_query_engine output keyword


async def talk(engine):
    handler = FunctionAgent(llm=llm, timeout=5).run("Hi")
    async for event in handler.stream_events():
        if isinstance(event, AgentStream):
            print(event.delta, event.tool_calls, event.raw)  # AgentStream raw attribute
        print(event.anything, engine.anything)
    print((await handler).retry_messages)  # AgentOutput retry_messages attribute
"""


def listed(*words):
    command = [Path(sys.executable).with_name("treadle"), "migrate", "--json", *map(str, words)]
    left = json.loads(subprocess.check_output(command))["left"]
    return [row for row in left if row["reason"] != "wrapped"]


def test_each_is_listed_with_its_line_before_and_after_the_imports_change(tmp_path):
    (file := tmp_path / "app.py").write_text(PROGRAM)
    for flags in [], ["--write"], []:
        found = {
            row["line"]: "{module} {name} {reason}".format(**row) for row in listed(file, *flags)
        }
        lines = enumerate(file.read_text().split("\n"), 1)
        assert found == {n: line.partition("  # ")[2] for n, line in lines if "  # " in line}


def test_nothing_is_listed_of_programs_that_work():
    root = Path(__file__).parents[2]
    assert listed(root / "examples", root / "src/treadle/packs/builtin") == []
