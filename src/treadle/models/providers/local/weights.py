"""A local model's weights are found by its name, downloaded, or converted once and cached."""

import re
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from treadle.models.providers.local import hub
from treadle.models.providers.local.networks.graphs import cached_as, convert_once, explained
from treadle.support.errors import ModelUnavailableError

_GGUF, _ONNX = ".v1.gguf", ".v1.onnx"
_DESCRIPTIONS = ["config.json", "tokenizer.json", "tokenizer_config.json"]
_SETTINGS = ["preprocessor_config.json", "chat_template.jinja"]  # which only some models have
_PREFERRED = ("q4_k_m", "q8_0")


@dataclass(frozen=True)
class Weights:
    """A GGUF file, with its image encoder (an mmproj file) if it has one; or an ONNX folder."""

    model: Path
    projector: Path | None = None


def find_weights(model: str) -> Weights:
    """The weights of a GGUF file, or of a folder or hub repo of GGUF or safetensors files."""
    path = local_path(model)
    if path is None:
        return _from_hub(model)
    return Weights(path) if path.is_file() else _from_folder(path.resolve())


def local_path(model: str) -> Path | None:
    """The file or folder that a name means, or None for a hub repo. A missing path is refused."""
    path = Path(model).expanduser()
    if path.exists():
        return path
    if path.suffix == ".gguf" or path.is_absolute() or model.startswith("."):
        raise ModelUnavailableError(f"There is no model at {model}. Check the path.")
    return None


def _from_folder(folder: Path) -> Weights:
    names = _names_in(folder)
    if parts := _choose_gguf(names):
        return _ready_made(folder, parts, _choose_projector(names))
    _require_safetensors(names, str(folder))
    return _converted(folder) or _convert(folder, folder)


def _from_hub(repo: str) -> Weights:
    if converted := _converted(repo):
        return converted
    folder = hub.cached_folder(repo)
    names = _names_in(folder) if folder else []
    if not (_choose_gguf(names) or {*_DESCRIPTIONS, "model.safetensors"} <= {*names}):
        names = hub.list_files(repo)
    # What shows that a download is whole comes last, so an interrupted one is taken up again.
    if parts := _choose_gguf(names):
        projector = _choose_projector(names)
        return _ready_made(hub.fetch(repo, [*projector, *parts]), parts, projector)
    weights = _require_safetensors(names, repo)
    settings = [name for name in _SETTINGS if name in names]
    return _convert(repo, hub.fetch(repo, [*_DESCRIPTIONS, *settings, *weights]))


def _ready_made(folder: Path, parts: list[str], projector: list[str]) -> Weights:
    return Weights(folder / parts[0], folder / projector[0] if projector else None)


def _converted(model: str | Path) -> Weights | None:
    for target in (cached_as(model, _ONNX), cached_as(model, _GGUF)):
        if target.exists():
            projector = target.with_suffix(".mmproj")
            return Weights(target, projector if projector.exists() else None)
    return None


def _convert(model: str | Path, folder: Path) -> Weights:
    """A model that sees images runs on llama.cpp, and any other on ONNX Runtime."""
    from treadle.models.providers.local.networks import conversion, decoder_graph

    with explained(folder):
        sees = conversion.sees_images(folder)
    target = cached_as(model, _GGUF if sees else _ONNX)

    def write(partial: Path) -> None:
        print(f"Converting {model} to {target}. This happens once.", file=sys.stderr)
        if sees:  # the encoder first, since `target` stands for both
            conversion.convert_projector(folder, partial)
            partial.replace(target.with_suffix(".mmproj"))
            conversion.convert(folder, partial)
            return
        partial.mkdir()
        decoder_graph.build(folder, partial)
        for name in {*_DESCRIPTIONS, *_SETTINGS} & {*_names_in(folder)}:
            shutil.copyfile(folder / name, partial / name)

    convert_once(folder, target, write)
    return Weights(target, target.with_suffix(".mmproj") if sees else None)


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*") if path.is_file()]


def _choose_gguf(names: Iterable[str]) -> list[str]:
    """The parts of one quantization, the usual one if it is there; empty if there is none."""
    files = sorted(n for n in names if n.endswith(".gguf") and "mmproj" not in n.lower())
    preferred = [name for kind in _PREFERRED for name in files if kind in name.lower()]
    for name in preferred or files:
        split = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name)
        if not split:
            return [name]
        parts = [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(int(split[2]))]
        if {*parts} <= {*files}:
            return parts
    return []


def _choose_projector(names: Iterable[str]) -> list[str]:
    """The image encoder, in 8 bits if that is there; empty if there is none."""
    files = [name for name in names if name.endswith(".gguf") and "mmproj" in name.lower()]
    return sorted(files, key=lambda name: ("q8_0" not in name.lower(), name))[:1]


def _require_safetensors(names: list[str], model: str) -> list[str]:
    weights = [name for name in names if re.fullmatch(r"model[^/]*\.safetensors", name)]
    if not weights or not {*_DESCRIPTIONS} <= {*names}:
        raise ModelUnavailableError(
            f"{model} holds no chat model. It needs a .gguf file, or model.safetensors with "
            f"{', '.join(_DESCRIPTIONS)}."
        )
    return weights
