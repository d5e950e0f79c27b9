import numpy as np
import pytest

from treadle import (
    BaseEmbedding,
    Document,
    HuggingFaceEmbedding,
    InputError,
    MockEmbedding,
    ModelUnavailableError,
    Settings,
    VectorStoreIndex,
)


@pytest.fixture(scope="module")
def minilm():
    return HuggingFaceEmbedding()


async def test_minilm_puts_like_meanings_together(minilm):
    query = await minilm.aget_query_embedding("a young dog")
    puppy, tax = await minilm.aget_text_embedding_batch(["The puppy barked.", "Taxes are due."])
    assert len(query) == 384
    assert np.linalg.norm(query) == pytest.approx(1, abs=1e-5)
    assert np.dot(query, puppy) > np.dot(query, tax) + 0.2


def test_text_beyond_the_window_counts(minilm):
    filler, query = "The meeting was long. " * 60, minilm.get_query_embedding("volcano")
    longer = minilm.get_text_embedding(filler + "Lava poured from the volcano. " * 30)
    assert np.dot(query, longer) > np.dot(query, minilm.get_text_embedding(filler)) + 0.1


def test_a_users_model_needs_two_methods():
    class Vowels(BaseEmbedding):
        def _get_text_embedding(self, text):
            return [text.count(vowel) for vowel in "aeiou"]

        def _get_query_embedding(self, query):
            return self._get_text_embedding(query)

    documents = [Document(text="banana"), Document(text="igloo")]
    index = VectorStoreIndex.from_documents(documents, embed_model=Vowels())
    assert index.as_retriever().retrieve("polo")[0].text == "igloo"


def test_a_bad_model_name_or_folder_is_a_clear_error(tmp_path):
    with Settings.override(embed_model="minilm"), pytest.raises(InputError, match="local:"):
        VectorStoreIndex()
    with pytest.raises(ModelUnavailableError, match=r"lacks tokenizer\.json"):
        VectorStoreIndex.from_documents([Document(text="x")], embed_model=f"local:{tmp_path}")


def test_a_batch_can_show_progress_and_vectors_can_be_compared(capsys):
    model, texts = MockEmbedding(64), ["ebb tide", "tide ebb", ""] * 7
    vectors = model.get_text_embedding_batch(texts, show_progress=True)
    assert vectors == model.get_text_embedding_batch(texts)
    assert "21/21" in capsys.readouterr().err
    assert [model.similarity(vectors[0], each) for each in vectors[1:3]] == pytest.approx([1, 0])
