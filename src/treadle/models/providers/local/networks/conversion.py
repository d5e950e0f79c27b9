"""Converting a SmolVLM model from safetensors to GGUF, a tensor at a time."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from treadle.models.providers.local.networks.decoder_graph import (
    head_size,
    key_heads,
    require_known,
    rope,
    unconvertible,
)
from treadle.models.providers.local.networks.safetensors import Tensor, tensors_in
from treadle.support.progress import Bar

# llama.cpp names the ways of splitting text before BPE; these are the steps that each one has.
_PRE_TOKENIZERS = {("Digits", "ByteLevel"): "smollm", ("ByteLevel",): "gpt-2"}
_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_VISION = ("model.vision_model.", "model.connector.")


def sees_images(folder: Path) -> bool:
    """Whether the model in `folder` has an image encoder for `convert_projector`."""
    return _json(folder / "config.json").get("model_type") == "idefics3"


def convert(folder: Path, target: Path) -> None:
    """Write the language model in `folder` to `target`, with 8-bit weights."""
    config = _text_config(folder)
    writer = gguf.GGUFWriter(target, "llama")
    _add_architecture(writer, config)
    _add_tokenizer(writer, folder, config["vocab_size"])

    def read(tensor: Tensor) -> np.ndarray:
        if ".q_proj." in tensor.name:
            return _pair_rotary_rows(tensor.read(), config["num_attention_heads"])
        if ".k_proj." in tensor.name:
            return _pair_rotary_rows(tensor.read(), key_heads(config))
        return tensor.read()

    tensors = [
        replace(tensor, name=tensor.name.replace("model.text_model.", "model."))
        for tensor in tensors_in(folder)
        if not tensor.name.startswith(_VISION)
    ]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    _write(writer, tensors, names, read)


def convert_projector(folder: Path, target: Path) -> None:
    """Write the image encoder in `folder` to `target`, as what llama.cpp calls an mmproj file."""
    config, pixels = _json(folder / "config.json"), _json(folder / "preprocessor_config.json")
    vision = config["vision_config"]
    writer = gguf.GGUFWriter(target, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(_text_config(folder)["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(vision["image_size"])
    # The model's own setting enlarges every image to 17 tiles, which takes a CPU a minute to read.
    writer.add_vision_preproc_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision.get("layer_norm_eps", 1e-6))
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean(pixels["image_mean"])
    writer.add_vision_image_std(pixels["image_std"])
    tensors = [tensor for tensor in tensors_in(folder) if tensor.name.startswith(_VISION)]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    _write(writer, tensors, names, Tensor.read)


def _write(
    writer: gguf.GGUFWriter,
    tensors: list[Tensor],
    names: gguf.TensorNameMap,
    read: Callable[[Tensor], np.ndarray],
) -> None:
    for tensor in tensors:
        name = names.get_name(tensor.name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise ValueError(f"a model of its kind has no tensor {tensor.name!r}")
        if _quantized(tensor):
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, _Q8_0)
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), _Q8_0)
        else:
            size = 4 * math.prod(tensor.shape)
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in Bar(tensors, desc="Converting", unit="tensor", leave=False, disable=None):
            values = read(tensor)
            writer.write_tensor_data(gguf.quantize(values, _Q8_0) if _quantized(tensor) else values)
    finally:
        writer.close()


def _text_config(folder: Path) -> dict[str, Any]:
    """The language model's settings. A model that `convert` would get wrong is refused."""
    config = _json(folder / "config.json")
    config = config.get("text_config", config)
    require_known(config, ["llama"])
    if not _pre_tokenizer(_json(folder / "tokenizer.json")):
        raise unconvertible("its tokenizer is not of the GPT-2 or SmolLM kind")
    return dict(config)


def _pair_rotary_rows(values: np.ndarray, heads: int) -> np.ndarray:
    """Transformers rotates a head's two halves together; llama.cpp rotates neighbouring rows."""
    return values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def _quantized(tensor: Tensor) -> bool:
    if "position_embedding" in tensor.name:  # llama.cpp adds it to floats as it is
        return False
    return len(tensor.shape) == 2 and tensor.shape[1] % gguf.GGML_QUANT_SIZES[_Q8_0][0] == 0


def _add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(key_heads(config))
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_rope_dimension_count(head_size(config))
    writer.add_rope_freq_base(rope(config).get("rope_theta", 10_000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = _json(folder / "tokenizer.json")
    tokens = [f"[PAD{n}]" for n in range(size)]
    kinds = [gguf.TokenType.UNUSED] * size
    for text, n in tokenizer["model"]["vocab"].items():
        tokens[n], kinds[n] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], kinds[added["id"]] = added["content"], kind
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(tokenizer))
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _pre_tokenizer(tokenizer: dict[str, Any]) -> str:
    given = tokenizer.get("pre_tokenizer") or {}
    steps = tuple(step.get("type") for step in given.get("pretokenizers", [given]))
    return _PRE_TOKENIZERS.get(steps, "")


def _json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))
