"""Finding a sentence model's files, and reading from them how the model is meant to be run."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.models.providers.local.hub import cached_folder, fetch, list_files
from treadle.models.providers.local.networks.bert import is_bert, tokenizer_in
from treadle.support.errors import ModelUnavailableError

_TOKENIZER, _POOLING, _SAFETENSORS = "tokenizer.json", "1_Pooling/config.json", "model.safetensors"
_WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", _SAFETENSORS)  # the fastest first
_SETTINGS = (
    "config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    _POOLING,
)
_USUAL_WINDOW = 256
# What these families were trained to see ahead of a query and a passage. Their files don't say.
_PREFIXES = {
    r"\be5-(small|base|large)(?!-instruct)": ("query:", "passage:"),
    r"\bbge-\w+-en\b": ("Represent this sentence for searching relevant passages:", ""),
    r"\bbge-\w+-zh\b": ("为这个句子生成表示以用于检索相关文章：", ""),
}


@dataclass(frozen=True)
class SentenceModel:
    """A model on this machine. It was trained on `window` tokens, and can take `positions`."""

    weights: Path
    tokenizer: Any
    pooling: str
    window: int
    positions: int
    query_prefix: str
    text_prefix: str


def sentence_model(name: str) -> SentenceModel:
    """The model in a folder or a hub repo, which is downloaded if it must be."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _downloaded(name)
    weights = _weights(name, _files_in(folder))
    pooling = _checked_pooling(name, folder, weights)
    window = _read(folder / "sentence_bert_config.json").get("max_seq_length") or _USUAL_WINDOW
    config = _read(folder / "config.json")
    unused = 2 if config.get("pad_token_id") == 1 else 0  # RoBERTa and MPNet count from 2
    prompts = _read(folder / "config_sentence_transformers.json").get("prompts") or {}
    known = (pair for family, pair in _PREFIXES.items() if re.search(family, Path(name).name))
    query, text = next(known, ("", ""))
    return SentenceModel(
        weights=folder / weights,
        tokenizer=tokenizer_in(folder),
        pooling=pooling,
        window=window,
        positions=config.get("max_position_embeddings", 512) - unused,
        query_prefix=prompts.get("query") or query,
        text_prefix=prompts.get("document") or prompts.get("passage") or text,
    )


def _downloaded(repo: str) -> Path:
    folder = cached_folder(repo)
    cached = _files_in(folder) if folder else set()
    # Another library may have cached safetensors without the settings that go with them.
    usable = cached.intersection(_WEIGHTS) - (set() if _POOLING in cached else {_SAFETENSORS})
    if folder and usable and _TOKENIZER in cached:
        return folder
    files = list_files(repo)
    weights = _weights(repo, files)
    wanted = [file for file in (*_SETTINGS, _TOKENIZER) if file in files]
    if weights == _SAFETENSORS:  # a model that can't run is refused before the large download
        _checked_pooling(repo, fetch(repo, wanted), weights)
    parts = [file for file in files if file.startswith(weights) and file != weights]
    return fetch(repo, [*wanted, *parts, weights])


def _files_in(folder: Path) -> set[str]:
    return {file for file in (_TOKENIZER, *_SETTINGS, *_WEIGHTS) if (folder / file).is_file()}


def _weights(name: str, files: Collection[str]) -> str:
    found = [file for file in _WEIGHTS if file in files]
    if _TOKENIZER not in files or not found:
        lacking = f"weights: one of {', '.join(_WEIGHTS)}" if _TOKENIZER in files else _TOKENIZER
        raise ModelUnavailableError(f"The embedding model {name!r} lacks {lacking}.")
    return found[0]


def _checked_pooling(name: str, folder: Path, weights: str) -> str:
    """How the tokens' vectors become one, "mean" or "cls", if the model can be run at all."""
    config, pooling = _read(folder / "config.json"), _read(folder / _POOLING)
    chosen = [key.split("_")[2] for key in pooling if "_mode_" in key and pooling[key] is True]
    mode = str(pooling.get("pooling_mode") or "+".join(chosen) or "mean")
    stages = {stage["type"].rpartition(".")[2] for stage in _read(folder / "modules.json")}
    if weights == _SAFETENSORS and not is_bert(config):
        kind = config.get("model_type", "unknown")
        problem = f"its architecture is {kind}, and with no onnx/model.onnx only plain BERT runs"
    elif others := stages - {"Transformer", "Pooling", "Normalize"}:
        problem = f"it has a {min(others)} stage"
    elif mode not in ("mean", "cls"):
        problem = f"its pooling is {mode}, not mean or cls"
    else:
        return mode
    raise ModelUnavailableError(
        f"The embedding model {name!r} can't be run: {problem}. "
        "Name another, such as 'sentence-transformers/all-MiniLM-L12-v2'."
    )


def _read(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise ModelUnavailableError(f"{file} is not valid JSON: {error}") from error
