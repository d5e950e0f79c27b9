import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from treadle import (
    Document,
    HuggingFaceEmbedding,
    InputError,
    ModelUnavailableError,
    VectorStoreIndex,
)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SAFETENSORS = dict.fromkeys(["config.json", "tokenizer.json", "model.safetensors"], MINILM)
PLAIN_ONNX = dict.fromkeys(["tokenizer.json", "onnx/model.onnx"], "Xenova/all-MiniLM-L6-v2")
TEXT = "The moon pulls the sea into two bulges."


def model_in(folder, files, settings=None, **options):
    for name in [*files, *(settings or {})]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name, repo in files.items():
        if name not in (settings or {}):
            (folder / name).symlink_to(hf_hub_download(repo, name))
    for name, content in (settings or {}).items():
        (folder / name).write_text(json.dumps(content))
    return HuggingFaceEmbedding(str(folder), **options)


def test_a_question_in_one_language_finds_a_passage_in_another():
    model = HuggingFaceEmbedding("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
    answers = {
        "What causes the tides?": "Der Mond zieht das Meer an, so entstehen Ebbe und Flut.",
        "¿Por qué sube la masa del pan?": "酵母使面团发酵膨胀。",
        "ミツバチはどうやって情報を伝えますか": "Bees dance to share directions.",
        "Когда отправляется поезд?": "Le train part à huit heures du matin.",
    }
    documents = [Document(text=text) for text in answers.values()]
    retriever = VectorStoreIndex.from_documents(documents, embed_model=model).as_retriever()
    assert {question: retriever.retrieve(question)[0].text for question in answers} == answers
    assert model.max_tokens == 126


@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token"])
def test_safetensors_give_the_vectors_of_the_same_models_onnx_export(tmp_path, pooling):
    settings = {"1_Pooling/config.json": {f"pooling_mode_{pooling}": True}}
    ours = model_in(tmp_path / "a", SAFETENSORS, settings).get_text_embedding(TEXT)
    exported = model_in(tmp_path / "b", PLAIN_ONNX, settings).get_text_embedding(TEXT)
    assert np.dot(ours, exported) > 0.9999
    is_mean = np.dot(ours, HuggingFaceEmbedding().get_text_embedding(TEXT)) > 0.97
    assert is_mean == (pooling == "mean_tokens")


def test_e5_gets_its_prefixes_and_its_window():
    e5 = HuggingFaceEmbedding("intfloat/e5-small-v2")
    bare = HuggingFaceEmbedding("intfloat/e5-small-v2", query_instruction="", text_instruction="")
    assert e5.get_query_embedding(TEXT) == bare.get_query_embedding(f"query: {TEXT}")
    assert e5.get_text_embedding(TEXT) == bare.get_text_embedding(f"passage: {TEXT}")
    assert (e5.max_tokens, bare.max_tokens) == (508, 510)


def test_a_model_may_name_its_own_prefix(tmp_path):
    settings = {"config_sentence_transformers.json": {"prompts": {"query": "Find: "}}}
    model = model_in(tmp_path, SAFETENSORS, settings)
    assert model.get_query_embedding(TEXT) == model.get_text_embedding(f"Find: {TEXT}")


def test_threads_get_the_same_vectors(tmp_path):
    model = model_in(tmp_path, SAFETENSORS)
    texts = [TEXT * n for n in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        vectors = list(pool.map(model.get_text_embedding, texts))
    assert vectors == model.get_text_embedding_batch(texts)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"config.json": {"model_type": "mpnet"}}, "architecture is mpnet"),
        ({"1_Pooling/config.json": {"pooling_mode_max_tokens": True}}, "pooling is max"),
        ({"modules.json": [{"type": "sentence_transformers.models.Dense"}]}, "Dense stage"),
    ],
)
def test_a_model_that_would_give_wrong_vectors_is_refused(tmp_path, settings, problem):
    with pytest.raises(ModelUnavailableError, match=problem):
        model_in(tmp_path, SAFETENSORS, settings).get_text_embedding(TEXT)


def test_a_window_is_held_to_what_the_model_can_take(tmp_path):
    assert model_in(tmp_path, SAFETENSORS, max_length=9000).max_tokens == 510
    with pytest.raises(InputError, match="max_length"):
        HuggingFaceEmbedding(max_length=2).get_text_embedding(TEXT)
