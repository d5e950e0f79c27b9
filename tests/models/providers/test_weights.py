import pytest

from treadle import ModelUnavailableError
from treadle.models.providers.local import weights
from treadle.models.providers.local.hub import fetch
from treadle.models.providers.local.networks import graphs

FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "model_cache", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def original():
    return fetch("HuggingFaceTB/SmolLM2-135M-Instruct", FILES)


def test_a_folder_is_converted_once_over_what_a_killed_conversion_left(cache, original, capsys):
    file = weights.find_weights(str(original)).model
    size = file.stat().st_size
    file.rename(file.with_suffix(".partial"))
    assert {weights.find_weights(str(original)) for _ in range(2)} == {weights.Weights(file)}
    assert file.stat().st_size == size
    assert not list(cache.glob("*.partial"))
    assert capsys.readouterr().err.count("Converting") == 2


def test_weights_that_are_cut_short_leave_nothing_in_the_cache(cache, original, tmp_path):
    (tmp_path / "cut").mkdir()
    for name in FILES:
        with (original / name).open("rb") as whole:
            (tmp_path / "cut" / name).write_bytes(whole.read(5_000_000))
    with pytest.raises(ModelUnavailableError, match="files are whole"):
        weights.find_weights(str(tmp_path / "cut"))
    assert {file.suffix for file in cache.iterdir()} <= {".lock"}


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["m-F16.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf"], "m-Q4_K_M.gguf"),
        (["mmproj-Q8_0.gguf", "z-F16.gguf"], "z-F16.gguf"),
        (["m-00002-of-00002.gguf", "m-00001-of-00002.gguf"], "m-00001-of-00002.gguf"),
    ],
)
def test_the_usual_file_is_chosen_among_several(tmp_path, names, chosen):
    for name in names:
        (tmp_path / name).touch()
    assert weights.find_weights(str(tmp_path)).model.name == chosen
