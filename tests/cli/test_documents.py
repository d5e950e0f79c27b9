import json
import re

import pytest


def test_index_counts_files_and_names_the_skipped_every_time(treadle, tmp_path):
    (tmp_path / "docs/torn.pdf").write_text("%PDF")
    report = json.loads(treadle("index", "docs", "--json").stdout)
    (skipped,) = report.pop("skipped")
    assert report == {"added": 2, "updated": 0, "removed": 0, "unchanged": 0}
    assert skipped["file"] == "torn.pdf"
    assert "damaged" in skipped["reason"]

    again = treadle("index", "docs")
    assert again.stdout == "0 added, 0 updated, 0 removed, 2 unchanged, 1 skipped\n"
    assert again.stderr.startswith("Skipped torn.pdf: it is damaged")


def test_search_indexes_first_and_finds_by_meaning(treadle):
    hits = json.loads(treadle("search", "docs", "baking a loaf", "-k", "1", "--json").stdout)
    assert hits == [
        {
            "file": "bread.txt",
            "page": None,
            "part": None,
            "ocr": False,
            "text": "Yeast makes dough rise.",
            "score": 0.5,
        }
    ]


def test_a_documents_text_stays_text_on_any_terminal(treadle, tmp_path):
    text = "[red]Café[/red] \x1b[2J" + " The rest is ordinary text." * 9
    (tmp_path / "docs/\x1b[1m.txt").write_text(text, encoding="utf-8")
    shown = treadle("search", "docs", "café", "-k", "1", PYTHONIOENCODING="ascii").stdout
    assert shown.startswith("1. \\x1b[1m.txt (score 1.00)\n   [red]Caf?[/red] \\x1b[2J The")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["index", "nowhere"], "no file or folder at 'nowhere'"),
        (["index", ""], "no file or folder"),
        (["index", "empty"], "no readable documents in empty"),
        (["search", "docs", " "], "query is empty"),
        (["index", "docs"], "not on this machine yet"),
    ],
)
def test_bad_input_gets_one_line_and_needs_no_model(treadle, tmp_path, arguments, message):
    (tmp_path / "empty").mkdir()
    no_models = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    done = treadle(*arguments, code=1, **no_models)
    assert done.stdout == ""
    assert done.stderr.count("Error: ") == 1
    assert message in done.stderr.splitlines()[-1]


def test_a_home_that_cant_be_written_is_a_clear_error(treadle):
    assert "bread.txt" in treadle("index", "docs", code=1, TREADLE_HOME="docs/bread.txt").stderr


@pytest.mark.parametrize("arguments", [["search", "docs"], ["search", "docs", "x", "-k", "0"]])
def test_wrong_usage_exits_with_2(treadle, arguments):
    assert "Usage:" in treadle(*arguments, code=2).stderr


def test_help_imports_no_heavy_library(treadle):
    done = treadle("--help", PYTHONPROFILEIMPORTTIME="1")
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "research" in done.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "pydantic", "onnxruntime", "xllamacpp", "pypdfium2", "docx"}
