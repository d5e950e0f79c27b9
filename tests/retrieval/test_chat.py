import io

import pytest

from treadle import (
    ChatMessage,
    Document,
    InputError,
    Memory,
    MockEmbedding,
    ModelUnavailableError,
    Settings,
    VectorStoreIndex,
)
from treadle.testing import ScriptedLLM

from .answering import sent

EARLIER = [ChatMessage("What is Whitby?"), ChatMessage("A port.", "assistant")]


@pytest.fixture
def index():
    texts = ["Whitby is a port with two piers.", "Yeast makes dough rise."]
    documents = [Document(text=text) for text in texts]
    return VectorStoreIndex.from_documents(documents, embed_model=MockEmbedding(embed_dim=4))


def test_a_follow_up_is_restated_for_the_search_and_answered_with_the_history(index):
    llm = ScriptedLLM(["A port.", "How many piers has Whitby?", "Two."])
    chat = index.as_chat_engine(llm=llm, similarity_top_k=1, system_prompt="Be {brief}.")
    chat.chat("What is Whitby?")
    response = chat.chat("How many has it?")
    assert (str(response), response.metadata["searched_for"]) == (
        "Two.",
        "How many piers has Whitby?",
    )
    assert "two piers" in response.source_nodes[0].text
    system, *history, asking = llm.requests[-1].messages
    assert (system.content, history) == ("Be {brief}.", EARLIER)
    assert asking.content.endswith("How many has it?")
    assert chat.chat_history == [
        *EARLIER,
        ChatMessage("How many has it?"),
        ChatMessage("Two.", "assistant"),
    ]
    chat.reset()
    assert chat.chat_history == []


@pytest.mark.parametrize(
    ("mode", "searched", "messages"),
    [("context", "And yeast?", 3), ("best", "Restated?", 3), ("condense_question", "Restated?", 1)],
)
def test_modes(index, mode, searched, messages):
    llm = ScriptedLLM(lambda _: "Restated?")
    response = index.as_chat_engine(chat_mode=mode, llm=llm).chat("And yeast?", EARLIER)
    assert (response.metadata["searched_for"], len(llm.requests[-1].messages)) == (
        searched,
        messages,
    )


async def test_a_streamed_turn_reaches_the_memory_when_it_is_whole(index):
    memory = Memory.from_defaults()
    chat = index.as_chat_engine(llm=ScriptedLLM(["A port."]), memory=memory)
    response = await chat.astream_chat("What is Whitby?")
    assert memory.get_all() == []
    assert [delta async for delta in response.async_response_gen()] == ["A ", "port."]
    assert memory.get_all() == EARLIER


def test_a_failed_turn_leaves_the_history_as_it_was(index):
    def down(_):
        raise ModelUnavailableError("Down.")

    chat = index.as_chat_engine(llm=ScriptedLLM(down), chat_history=EARLIER)
    with pytest.raises(ModelUnavailableError):
        chat.chat("And yeast?")
    assert chat.chat_history == EARLIER


def test_a_long_conversation_gives_way_to_the_passages(index):
    llm = ScriptedLLM(lambda _: "Whitby piers?", context_window=900)
    chat = index.as_chat_engine(llm=llm, chat_history=[ChatMessage("潮" * 900), *EARLIER] * 50)
    chat.chat("How many piers?")
    assert all(len(Settings.tokenizer(text)) < 900 - 256 for text in sent(llm))
    assert llm.requests[-1].messages[:-1] == tuple(EARLIER)
    assert "two piers" in sent(llm)[-1]


def test_a_context_prompt_is_the_systems(index):
    llm = ScriptedLLM(["Two."])
    options = {"context_prompt": "Use: {context_str}", "similarity_top_k": 1}
    index.as_chat_engine(chat_mode="context", llm=llm, **options).chat("Piers?", EARLIER)
    system, *rest = llm.requests[0].messages
    assert str(system) == "system: Use: Whitby is a port with two piers."
    assert rest == [*EARLIER, ChatMessage("Piers?")]


def test_wrong_options_are_named(index):
    with pytest.raises(InputError, match="condense_plus_context"):
        index.as_chat_engine(chat_mode="react")
    with pytest.raises(InputError, match="chat_history"):
        index.as_chat_engine(memory=EARLIER)
    with pytest.raises(TypeError, match="system_prompt"):
        index.as_chat_engine(system_promt="Be brief.")


def test_a_system_message_in_the_history_outlasts_the_turns(index):
    llm, rule = ScriptedLLM(["Deux."], context_window=900), ChatMessage("Speak French.", "system")
    index.as_chat_engine("context", llm).chat("Piers?", [rule, *EARLIER * 100])
    assert llm.requests[0].messages[:2] == (rule, EARLIER[0])


def test_verbose_prints_what_is_searched_for(index, capsys):
    llm = ScriptedLLM(["Has Whitby piers?", "Two."])
    index.as_chat_engine(llm=llm, verbose=True).chat("Has it piers?", EARLIER)
    assert capsys.readouterr().out.startswith("Searching for 'Has Whitby piers?'\n")


@pytest.mark.parametrize("ending", ["", "exit\nNever asked\n"])
def test_the_terminal_chat_runs_until_exit_or_the_end_of_input(index, ending, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"What is Whitby?\n\n{ending}"))
    chat = index.as_chat_engine(llm=ScriptedLLM(["A port."]))
    chat.chat_repl()
    assert "A port.\n" in capsys.readouterr().out and chat.chat_history == EARLIER


def test_a_reply_cannot_steer_the_terminal(index, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("What is Whitby?"))
    index.as_chat_engine(llm=ScriptedLLM(["A port.\x1b[2J\nIn Yorkshire."])).chat_repl()
    assert "A port.\\x1b[2J\nIn Yorkshire.\n" in capsys.readouterr().out
