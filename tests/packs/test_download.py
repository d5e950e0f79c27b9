import inspect
import re
from pathlib import Path

import pytest

from treadle import (
    Document,
    MockEmbedding,
    ResearchPack,
    VectorStoreIndex,
    download_integration,
    download_llama_pack,
)
from treadle.testing import ScriptedLLM

pytestmark = pytest.mark.usefixtures("in_scratch")

LISTED = 'format = 1\n[[pack]]\nname = "tides"\nclass = "TidePack"\n'


@pytest.fixture(autouse=True)
def _no_installer(monkeypatch):
    monkeypatch.setattr("subprocess.run", lambda *a, **k: pytest.fail(f"Ran {a}"))


def llamahub_folder(base="BaseLlamaPack"):
    package = Path("old/llama_packs/tides")
    package.mkdir(parents=True)
    Path("old/pyproject.toml").write_text(
        '[tool.llamahub]\nimport_path = "llama_packs.tides"\ncontains_example = false\n'
        '[tool.llamahub.class_authors]\nTidePack = "someone"\n'
    )
    (package / "__init__.py").write_text("from llama_packs.tides.base import TidePack")
    (package / "base.py").write_text(
        f"from treadle import BaseLlamaPack\nclass TidePack({base}):\n"
        "    def get_modules(self): return {}\n    def run(self): return 'high'\n"
    )


@pytest.mark.parametrize("name", ["ResearchPack", "research"])
def test_a_built_in_pack_is_found_by_class_or_name_with_no_catalogue_read(name):
    assert download_llama_pack(name, catalogues=["absent.toml"]) is ResearchPack


def test_an_unknown_name_gives_the_nearest_and_writes_nothing():
    with pytest.raises(ValueError, match="nearest names: ResearchPack"):
        download_llama_pack("ReserchPack", "mine")
    assert not Path("mine").exists()


def test_a_class_that_is_not_a_pack_is_refused():
    llamahub_folder(base="object")
    with pytest.raises(ValueError, match="TidePack is not a pack"):
        download_llama_pack("./old", "mine")
    assert not Path("mine").exists()


def test_a_copy_is_loaded_again_with_its_edits():
    llamahub_folder()
    first = download_llama_pack("./old", "mine")
    assert first().run() == "high"
    assert download_llama_pack("./old", "mine") is first
    code = Path("mine/llama_packs/tides/base.py")
    code.write_text(code.read_text().replace("high", "neap"))
    assert download_llama_pack("TidePack", "mine")().run() == "neap"
    assert download_llama_pack("./old")().run() == "high"


def test_a_folder_with_other_files_or_another_pack_is_left_alone():
    llamahub_folder()
    download_llama_pack("./old", "copy")
    Path("notes").mkdir()
    Path("notes/README.md").write_text("Mine")
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    for folder in ("copy", "old", "notes", "notes/README.md"):
        with pytest.raises(ValueError, match="not an empty folder"):
            download_llama_pack("ResearchPack", folder)
    assert before == {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def test_a_copy_that_fails_halfway_leaves_nothing(monkeypatch):
    rename = Path.rename

    def full_disk(path, to):
        if path.name == "pyproject.toml":
            raise OSError("No space left")
        return rename(path, to)

    monkeypatch.setattr(Path, "rename", full_disk)
    with pytest.raises(OSError, match="No space"):
        download_llama_pack("ResearchPack", "mine")
    assert not Path("mine").exists()


@pytest.mark.parametrize("text", ["--pre", "-e .", "a --pre", "a>1\n--pre", "", "Treadle>=1"])
def test_a_source_is_never_an_option_nor_treadle(text):
    with pytest.raises(ValueError, match=r"not a source|doesn't install itself"):
        download_integration(text, "tides", "Tide")


def test_an_integration_that_is_present_is_only_imported():
    assert download_integration("pytest>=1", "pytest", "Item") is pytest.Item
    with pytest.raises(ValueError, match="Did you mean 'Item'"):
        download_integration("pytest", "pytest", "Itm")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format = 2", "format = 1"),
        ("<html>", "not TOML"),
        ("#" * 5_000_001, "over 5 MB"),
        (LISTED, "pack.1.source"),
        (LISTED + 'source = "--pre"', "wrong source for tides"),
        (LISTED + 'source = "./tides"', "can't name a folder"),
        (LISTED + 'source = "tides"\nrequires_python = "3"', "requires_python"),
        (LISTED + 'source = "tides"\nmodule = "../up"', "pack.1.module"),
        (LISTED.replace('"tides"', '"../up"') + 'source = "tides"', "pack.1.name"),
        (LISTED + 'source = "tides"\nrequires-python = ">=9"', "needs Python >=9"),
        ("\ufeff" + LISTED + 'source = "tides"\nrequires-treadle = ">=50"', "needs treadle >=50"),
        (None, "status 404"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_wrong_catalogue_is_explained_without_its_password(site, text, message):
    if text:
        (site.folder / "packs.toml").write_text(text, "utf-8")
    address = f"http://ann:s3cret@{site.host}/packs.toml?token=s3cret"
    with pytest.raises(ValueError, match=re.escape(message)) as raised:
        download_llama_pack("TidePack", catalogues=[address])
    assert "s3cret" not in str(raised.value)
    assert site.requests[0][1].startswith("Basic ")


def copied(name):
    pack = download_llama_pack(name, "mine")
    assert Path(inspect.getfile(pack)).is_relative_to(Path("mine").resolve())
    package = pack.__module__.partition(".")[0]
    assert f"from {package} import" in Path("mine/example.py").read_text()
    return pack


def test_the_research_pack_runs_from_its_copy():
    fact = "Ada Brandt built the Skerry lighthouse."
    index = VectorStoreIndex.from_documents([Document(text=fact)], embed_model=MockEmbedding(8))
    pack = copied("ResearchPack")(index, ScriptedLLM(["a fact", fact]), guided=True)
    assert pack.run("Who built the Skerry lighthouse?").answer == f"{fact} [1]"


def test_the_search_pack_runs_from_its_copy(site):
    hit = '{"url": "https://tides.example/", "title": "Tides", "content": "High at noon."}'
    (site.folder / "search").write_text(f'{{"results": [{hit}]}}')
    pack = copied("AgentSearchRetrieverPack")(1, search_provider=f"searxng:http://{site.host}")
    assert [hit.text for hit in pack.run("tides")] == ["High at noon."]


def test_the_guard_pack_runs_from_its_copy():
    pack = copied("LlamaGuardModeratorPack")(llm=ScriptedLLM(["unsafe\nS1"]))
    assert pack.run("A threat") == "unsafe\nS1"


def test_the_image_pack_runs_from_its_copy():
    pack = copied("LlavaCompletionPack")(b"\x89PNG\r\n\x1a\n", llm=ScriptedLLM(["A cat."]))
    assert pack.run("What is it?").text == "A cat."
