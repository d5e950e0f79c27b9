"""What is particular to Gemini. The contract suite has what it shares with other providers."""

import runpy
import sys
from pathlib import Path

import pytest
from google.genai import types
from google.oauth2.credentials import Credentials

from treadle import (
    ChatMessage,
    FunctionAgent,
    GoogleGenAI,
    GoogleGenAIEmbedding,
    InputError,
    ModelAuthError,
    ModelUnavailableError,
    RateLimitError,
    RefusalError,
    ToolSelection,
    ToolSpec,
    Usage,
)

from .wires.gemini import Gemini

SEARCH = {"tools": [types.Tool(google_search=types.GoogleSearch())]}
TIDE = ToolSpec("tide", "The tide.", {"type": "object", "properties": {"port": {"type": "string"}}})
RETRY_INFO = "type.googleapis.com/google.rpc.RetryInfo"


def tide(port: str) -> str:
    """The tide at a port."""
    return f"High at {port}"


def cited(message):
    return [(message.content[c.start : c.end], c.url) for c in message.citations]


def test_google_search_and_function_tools_are_both_in_the_request(gemini):
    llm = GoogleGenAI("gemini-3-flash", generation_config=SEARCH)
    for tools in [TIDE], []:
        gemini.says("Hello")
        llm.complete("Hi", tools=tools)
    both, search_only = gemini.requests
    assert both["tools"][0] == {"googleSearch": {}}
    assert [f["name"] for f in both["tools"][1]["functionDeclarations"]] == ["tide"]
    assert both["toolConfig"] == {"includeServerSideToolInvocations": True}
    assert search_only["tools"] == [{"googleSearch": {}}] and "toolConfig" not in search_only


def test_a_model_that_cannot_take_both_says_so_before_any_request(gemini):
    with pytest.raises(InputError, match="Gemini 3 or later"):
        GoogleGenAI("gemini-2.5-flash", generation_config=SEARCH).complete("Hi", tools=[TIDE])
    assert not gemini.requests


def test_a_searching_copy_leaves_its_original_alone(gemini):
    llm = GoogleGenAI()
    for each in llm.with_google_search().with_google_search(), llm:
        gemini.says("Hello")
        each.complete("Hi")
    assert [request.get("tools") for request in gemini.requests] == [[{"googleSearch": {}}], None]


@pytest.mark.parametrize("with_text", [True, False])
def test_grounding_becomes_citations_counted_in_characters(gemini, with_text):
    sources = {"Tromsø 🌊 is far.": "https://a.example/1", "東京 is not.": "https://b.example/2"}
    thought = {"text": "Hmm, é.", "thought": True}
    reply = gemini.says(thought, "Tromsø 🌊 is", " far. 東京 is not.", sources=sources)
    for support in reply[-1]["candidates"][0]["groundingMetadata"]["groundingSupports"]:
        if not with_text:
            del support["segment"]["text"]
    message = GoogleGenAI(generation_config=SEARCH).chat([ChatMessage("Where?")]).message
    assert message.content == "Tromsø 🌊 is far. 東京 is not."
    assert cited(message) == list(sources.items())
    assert message.citations[0].title == "a.example"


def test_a_segment_is_placed_by_its_part_or_its_text_or_else_dropped(gemini):
    signed = {"text": "Né. ", "thoughtSignature": gemini.signature()}
    reply = gemini.says(signed, "One. Two.", sources={"One.": "https://a.example/"})
    reply[-1]["candidates"][0]["groundingMetadata"]["groundingSupports"] = [
        {"segment": {"partIndex": 1, "endIndex": 4}, "groundingChunkIndices": [0, 7]},
        {"segment": {"endIndex": 4, "text": "Two."}, "groundingChunkIndices": [0]},
        {"segment": {"endIndex": 4, "text": "Six."}, "groundingChunkIndices": [0]},
    ]
    message = GoogleGenAI().chat([ChatMessage("Count")]).message
    assert [text for text, _ in cited(message)] == ["One.", "Two."]


async def test_a_resumed_run_echoes_every_part_and_signature_from_the_journal(gemini, tmp_path):
    def agent():
        llm = GoogleGenAI(generation_config=SEARCH, max_retries=0)
        return FunctionAgent(llm=llm, tools=[tide], journal=tmp_path / "runs.db")

    search = {"id": "s1", "toolType": "GOOGLE_SEARCH_WEB"}
    parts = [
        {"text": "Ports first.", "thought": True},
        {"toolCall": search | {"args": {"q": ["ports"]}}, "thoughtSignature": gemini.signature()},
        {"toolResponse": search | {"response": {"a_b": 1}}, "thoughtSignature": gemini.signature()},
        gemini.call("tide", id="c1", port="Oslo"),
        {"functionCall": {"name": "tide", "args": {"port": "Bergen"}}},
        {"text": "", "thoughtSignature": gemini.signature()},
    ]
    gemini.says(*parts)
    gemini.fails(503, "Busy")
    with pytest.raises(ModelUnavailableError):
        await agent().run("Tides?", run_id="r")
    gemini.says("High at both.")
    assert str(await agent().run("Tides?", run_id="r")) == "High at both."
    assert len(gemini.requests) == 3
    _, echoed, results = gemini.requests[-1]["contents"]
    assert types.Content(**echoed) == types.Content(role="model", parts=parts)
    assert [part["functionResponse"] for part in results["parts"]] == [
        {"id": "c1", "name": "tide", "response": {"output": "High at Oslo"}},
        {"name": "tide", "response": {"output": "High at Bergen"}},
    ]


@pytest.mark.parametrize("change", ["arguments", "model"])
def test_a_call_that_this_model_did_not_make_has_the_stand_in_signature(gemini, change):
    gemini.says(gemini.call("tide", port="Oslo"))
    history = [ChatMessage("Tide?")]
    history.append(GoogleGenAI("gemini-3-pro").chat(history, tools=[TIDE]).message)
    [call] = history[-1].tool_calls
    if change == "arguments":
        call.tool_kwargs = {"port": "Bergen"}
    history.append(ChatMessage("High", "tool", tool_id=call.tool_id))
    gemini.says("High.")
    GoogleGenAI("gemini-3-flash" if change == "model" else "gemini-3-pro").chat(history)
    assert gemini.requests[-1]["contents"][1]["parts"] == [
        {
            "functionCall": {"name": "tide", "args": call.tool_kwargs},
            "thoughtSignature": "skip_thought_signature_validator",
        }
    ]


def test_results_go_back_in_the_order_of_their_calls(gemini):
    calls = [ToolSelection(tool_id=port, tool_name="tide") for port in "ab"]
    gemini.says("Done")
    GoogleGenAI().chat(
        [
            ChatMessage("Tides?"),
            ChatMessage(role="assistant", tool_calls=calls),
            ChatMessage("No such port", "tool", tool_id="b", is_error=True),
            ChatMessage("High", "tool", tool_id="a"),
        ]
    )
    parts = gemini.requests[0]["contents"][-1]["parts"]
    responses = [part["functionResponse"]["response"] for part in parts]
    assert responses == [{"output": "High"}, {"error": "No such port"}]


def test_the_config_is_kept_beside_what_a_call_sets(gemini):
    config = types.GenerateContentConfig(system_instruction="Be brief.", temperature=0.5, seed=7)
    gemini.says("Hello")
    messages = [ChatMessage("Be kind.", "system"), ChatMessage("Hi")]
    GoogleGenAI(generation_config=config).chat(messages, max_tokens=9)
    [request] = gemini.requests
    assert request["generationConfig"] == {"temperature": 0.5, "seed": 7, "maxOutputTokens": 9}
    assert request["systemInstruction"]["parts"] == [{"text": "Be brief."}, {"text": "Be kind."}]
    assert config.model_fields_set == {"system_instruction", "temperature", "seed"}


def test_usage_counts_thoughts_and_what_a_search_read(gemini):
    counts = {"thoughtsTokenCount": 30, "toolUsePromptTokenCount": 50, "cachedContentTokenCount": 9}
    gemini.says("A", "B")[-1]["usageMetadata"] |= counts
    usage = GoogleGenAI().complete("Hi").usage
    assert usage == Usage(prompt_tokens=150, cached_tokens=9, completion_tokens=32)


def test_retry_info_sets_the_wait(gemini):
    gemini.fails(429, "Quota", {"@type": RETRY_INFO, "retryDelay": "0.01s"})
    gemini.fails(429, "Quota", {"@type": RETRY_INFO, "retryDelay": "3600s"})
    with pytest.raises(RateLimitError, match="Wait 3600 s"):
        GoogleGenAI(max_retries=5).complete("Hi")
    assert len(gemini.requests) == 2


def test_a_malformed_call_is_asked_for_again(gemini):
    gemini.says(finish="MALFORMED_FUNCTION_CALL")
    gemini.says(gemini.call("tide", port="Oslo"))
    [call] = GoogleGenAI().chat([ChatMessage("Tide?")], tools=[TIDE]).message.tool_calls
    assert call.tool_kwargs == {"port": "Oslo"}


def test_a_wrong_key_is_an_auth_error_though_its_status_is_400(gemini):
    gemini.fails(400, "API key secret-key not valid.", {"reason": "API_KEY_INVALID"})
    with pytest.raises(ModelAuthError, match=r"API key \[key\] not valid"):
        GoogleGenAI().complete("Hi")


def test_a_missing_key_names_its_variable(gemini, monkeypatch):
    monkeypatch.delenv("GOOGLE_API_KEY")
    monkeypatch.delenv("GEMINI_API_KEY", raising=False)
    with pytest.raises(ModelAuthError, match="set GOOGLE_API_KEY"):
        GoogleGenAI().complete("Hi")


def test_a_blocked_prompt_is_a_refusal(gemini):
    gemini.replies.append([{"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}])
    with pytest.raises(RefusalError, match="PROHIBITED_CONTENT"):
        GoogleGenAI().complete("Hi")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"generation_config": {"temprature": 1}}, "Did you mean 'temperature'"),
        ({"generation_config": {"tools": [tide]}}, "Give functions to the agent"),
        ({"http_options": {"base_url": "localhost"}}, "not an address"),
        ({"model": "../files?x"}, "not a model's name"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, said):
    with pytest.raises(InputError, match=said):
        GoogleGenAI(**arguments)


def test_embeddings_come_in_batches_with_their_task(gemini):
    model = GoogleGenAIEmbedding(embed_batch_size=2, embedding_config={"output_dimensionality": 2})
    assert model.get_text_embedding_batch(["a", "bb", "ccc"]) == [[1, 1], [2, 1], [3, 1]]
    assert model.get_query_embedding("dddd") == [4, 1]
    tasks = [[each["taskType"] for each in body["requests"]] for body in gemini.requests]
    assert tasks == [["RETRIEVAL_DOCUMENT"] * 2, ["RETRIEVAL_DOCUMENT"], ["RETRIEVAL_QUERY"]]
    assert model.model_name == "gemini-embedding-001:2"


def test_a_later_embedding_model_gets_its_task_in_the_text(gemini):
    model = GoogleGenAIEmbedding("gemini-embedding-2")
    assert len(model.get_text_embedding_batch(["a", "b"])) == 2
    model.get_query_embedding("tides")
    [request] = gemini.requests[-1]["requests"]
    assert request["content"]["parts"] == [{"text": "task: search result | query: tides"}]
    assert "taskType" not in request


def test_the_example_searches_takes_a_note_and_prints_its_source(gemini, monkeypatch, capsys):
    gemini.says(gemini.call("record_note", note="2 August"))
    gemini.says("It is on 2 August.", sources={"2 August": "https://sky.example/eclipse"})
    monkeypatch.setattr(sys, "argv", ["gemini_search.py", "When?"])
    runpy.run_path(Path(__file__).parents[3] / "examples/gemini_search.py", run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "It is on 2 August.",
        "Note: 2 August",
        "Source of '2 August': https://sky.example/eclipse",
    ]
    assert {"googleSearch": {}} in gemini.requests[0]["tools"]


def test_a_setting_that_only_vertex_takes_is_named(gemini):
    with pytest.raises(InputError, match="audio_timestamp"):
        GoogleGenAI(generation_config={"audio_timestamp": True}).complete("Hi")
    with pytest.raises(InputError, match="auto_truncate"):
        GoogleGenAIEmbedding(embedding_config={"auto_truncate": True}).get_text_embedding("Hi")


async def test_vertex_is_asked_in_its_project_with_googles_credentials(server):
    server.replies = [Gemini().says("Hei")]
    config = {"project": "p", "location": "europe-north1", "credentials": Credentials("t0ken")}
    llm = GoogleGenAI("m", vertexai_config=config, http_options={"base_url": server.url})
    assert (await llm.acomplete("x")).text == "Hei"
    assert "/projects/p/locations/europe-north1/publishers/google/models/m:" in server.paths[0]
    assert server.headers[0]["authorization"] == "Bearer t0ken"
