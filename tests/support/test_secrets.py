"""Keys reach no journal, log or model, and requests go where the user said."""

import pytest

from treadle import FunctionAgent, FunctionTool, InputError, OpenAI
from treadle.journal import open_journal, ownership
from treadle.testing import ScriptedLLM, call

KEY = "sk-live-123456"


class Refused(Exception):
    def __init__(self, message):
        super().__init__(message)
        self.headers, self.url = {"Authorization": KEY}, f"https://a.example/?key={KEY}"


@pytest.mark.parametrize(
    ("said", "is_given"),
    [
        ("401 for url 'https://a.example/v1?q=x&key={}'", False),
        ("Max retries exceeded with url: /v1?key={} (Caused by a timeout)", False),
        ("can't reach postgresql://ann:{}@db/shop", False),
        ("host=db password={} failed", False),
        ("404 for https://a.example/{}/weather", True),
    ],
)
async def test_a_tools_error_loses_its_keys(said, is_given, tmp_path, caplog):
    def weather(key: str = ""):
        raise Refused(said.format(KEY))

    tool = FunctionTool.from_defaults(weather, partial_params={"key": KEY} if is_given else None)
    llm = ScriptedLLM([call("weather"), "Sorry."])
    await FunctionAgent(llm=llm, tools=[tool], journal=tmp_path / "runs.db").run("Weather?")
    told = llm.requests[-1].messages[-1].content
    assert said.format("***").replace("q=x", "q=***") in told
    assert KEY not in told + caplog.text
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize("spec", [f"host=db password={KEY}", f'"postgresql://ann:{KEY}@db/shop"'])
def test_a_misspelled_database_is_not_taken_for_a_file(spec):
    with pytest.raises(InputError) as refusal:
        open_journal(spec)
    assert KEY not in str(refusal.value)


def test_llamaindexs_name_for_a_gateway_is_read(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("OPENAI_API_BASE", "http://127.0.0.1:9/v1")
    assert OpenAI("gpt").api_base == "http://127.0.0.1:9/v1"


def test_an_owner_in_another_container_is_alive_for_its_lease():
    _, started, host = ownership.this_process().split(" ", 2)
    assert not ownership.is_alive(f"4194000 {started} {host}", float("inf"))
    assert ownership.is_alive(f"4194000 {started} {host.partition('/')[0]}/other/1", float("inf"))
