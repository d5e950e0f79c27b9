import os
import zipfile
from pathlib import Path

import pytest

from treadle import BaseReader, Document, InputError, SimpleDirectoryReader
from treadle.retrieval.readers import isolation

from .reading import load, pdf


@pytest.mark.parametrize(
    ("content", "title"),
    [
        ("# Tides\r\n\r\nThey rise.", "Tides"),
        ("---\ntitle: 'Tides'\n---\nThey rise.", "Tides"),
        ("Tides\n=====\nThey rise.", "Tides"),
        ("They rise.\nThey fall.", "sea"),
    ],
)
def test_the_title_is_the_documents_own_or_else_the_files_name(tmp_path, content, title):
    (document,) = load(tmp_path / "sea.md", content)
    assert document.metadata["title"] == title
    assert document.text == content.replace("\r", "")


def test_each_bad_file_is_named_with_its_reason_and_the_rest_is_read(tmp_path, caplog):
    lock = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'1' * 64}> /U <{'2' * 64}> >>"
    bad = {
        "scan.pdf": (pdf([]), "no text"),
        "locked.pdf": (pdf(["Secret"], trailer=lock), "password"),
        "torn.pdf": (b"%PDF-1.4 and no more", "damaged"),
        "torn.docx": (b"PK\x03\x04", "damaged"),
        "locked.xlsx": (b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"), "password"),
        "photo.png": (b"\x89PNG", "damaged"),
        "song.mp3": (b"ID3", "unsupported"),
        "program.txt": (bytes(range(256)) * 9, "binary"),
        "empty.md": (b"", "empty"),
        "blank.md": (b" \n", "no text"),
        "huge.txt": (b"", "200 MB"),
        "wide.csv": (b"h" * 50_000 + b",b\n" + b"x,y\n" * 2500, "100,000,000 characters"),
        "bomb.pptx": (b"", "unpacks to over 500 MB"),
    }
    for name, (content, _) in bad.items():
        (tmp_path / name).write_bytes(content)
    os.truncate(tmp_path / "huge.txt", 200_000_001)
    with zipfile.ZipFile(tmp_path / "bomb.pptx", "w") as bomb:
        bomb.writestr("slide.xml", "x")
        bomb.filelist[0].file_size = 500_000_001
    (tmp_path / "good.txt").write_text("Fine.")

    reader = SimpleDirectoryReader(tmp_path)
    assert [document.text for document in reader.load_data()] == ["Fine."]
    reasons = {skipped.file: skipped.reason for skipped in reader.skipped}
    assert reasons.keys() == bad.keys()
    for name, (_, reason) in bad.items():
        assert reason in reasons[name]
        assert name in caplog.text


def test_clutter_loops_pipes_and_links_out_of_the_folder_are_passed_over(tmp_path):
    folder = tmp_path / "docs"
    for name in ["out.txt", "docs/sub/a.TXT", "docs/.git/b.txt", "docs/.c.txt", "docs/~$d.docx"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("Text.")
    links = {"sub/up": "..", "self.txt": "self.txt", "out.txt": "../out.txt", "parent": ".."}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe.txt")
    reader = SimpleDirectoryReader(folder, recursive=True)
    assert [document.metadata["file"] for document in reader.load_data()] == ["sub/a.TXT"]
    assert reader.skipped == []


def test_the_reader_chooses_files_and_adds_ids_and_metadata(tmp_path):
    (tmp_path / "old").mkdir()
    for name in ["a.md", "b.txt", "draft.md", "old/c.md"]:
        (tmp_path / name).write_text("Text.")
    (document,) = SimpleDirectoryReader(
        tmp_path,
        recursive=True,
        exclude=["draft*", "old"],
        required_exts=[".md"],
        filename_as_id=True,
        file_metadata=lambda path: {"kind": path[-2:]},
    ).load_data()
    assert document.doc_id == document.metadata["file_path"] == str(tmp_path / "a.md")
    assert document.metadata["kind"] == "md"
    assert len(SimpleDirectoryReader(tmp_path).load_data()) == 3


@pytest.mark.parametrize("pattern", ["old/**/*.md", "old/**", "**/old", "./old/", Path("old")])
def test_an_excluded_pattern_reaches_any_depth(tmp_path, pattern):
    (tmp_path / "old/x/y").mkdir(parents=True)
    for name in ["a.md", "old/b.md", "old/x/c.md", "old/x/y/d.md"]:
        (tmp_path / name).write_text("Text.")
    reader = SimpleDirectoryReader(tmp_path, recursive=True, exclude=[pattern, ""])
    assert reader.input_files == [tmp_path / "a.md"]


def test_a_folder_is_not_excluded_by_the_folders_that_it_is_in(tmp_path):
    (tmp_path / "old/docs").mkdir(parents=True)
    (tmp_path / "old/docs/a.md").write_text("Text.")
    assert SimpleDirectoryReader(tmp_path / "old/docs", exclude=["old/**"]).input_files


def test_a_missing_or_empty_folder_is_an_error(tmp_path):
    with pytest.raises(InputError, match="one or more input_files"):
        SimpleDirectoryReader(input_files=tmp_path.glob("*.md"))
    with pytest.raises(InputError, match="no file or folder"):
        SimpleDirectoryReader(tmp_path / "nowhere")
    with pytest.raises(InputError, match="No files"):
        SimpleDirectoryReader(tmp_path)


def test_a_parser_that_overruns_loses_only_its_file(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(isolation, "SECONDS", 0.001)
        patch.setattr(isolation, "SECONDS_PER_MB", 0)
        (tmp_path / "a.html").write_text("<p>Slow" * 200_000)
        (tmp_path / "b.txt").write_text("Fine.")
        reader = SimpleDirectoryReader(tmp_path)
        assert [document.text for document in reader.load_data()] == ["Fine."]
        assert "seconds to read" in reader.skipped[0].reason
    assert load(tmp_path / "a.html", "<p>Quick")[0].text == "Quick"


async def test_files_read_at_once_keep_their_order_and_ids(tmp_path):
    for number in range(6):
        (tmp_path / f"{number}.pdf").write_bytes(pdf([f"Page {number}"]))
    reader = SimpleDirectoryReader(tmp_path, num_files_limit=5)
    documents = await reader.aload_data(num_workers=2)
    assert [document.text for document in documents] == [f"Page {n}" for n in range(5)]
    assert documents == reader.load_data()


def test_lazy_loading_reads_a_file_only_when_it_is_reached(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("Old.")
    files = SimpleDirectoryReader(tmp_path).iter_data()
    next(files)
    (tmp_path / "b").write_text("New.")
    assert next(files)[0].text == "New."


def test_secrets_are_read_only_when_named(tmp_path):
    for name in [".env", "prod.env", "id_rsa", "secrets.yaml", ".notes.md", "secrets.py"]:
        (tmp_path / name).write_text("a = 1")
    (tmp_path / "link.txt").symlink_to(".env")
    (tmp_path / "deploy").write_text("-----BEGIN RSA PRIVATE KEY-----\n" + "A" * 64)
    reader = SimpleDirectoryReader(tmp_path, exclude_hidden=False)
    assert [d.metadata["file"] for d in reader.load_data()] == [".notes.md", "secrets.py"]
    assert ["secret" in skipped.reason for skipped in reader.skipped] == [True] * 6
    assert load(tmp_path / "secrets.yaml")[0].text == "a = 1"


class Shouter(BaseReader):
    def load_data(self, file, extra_info=None):
        return [Document(text=file.read_text("ascii").upper(), extra_info={"loud": True})]


def test_a_users_reader_takes_a_suffix_and_its_failure_skips_one_file(tmp_path):
    (tmp_path / "a.TXT").write_text("hey")
    (tmp_path / "b.txt").write_bytes(b"\xff")
    reader = SimpleDirectoryReader(tmp_path, file_extractor={".txt": Shouter()})
    (document,) = reader.load_data()
    assert document.text == "HEY"
    assert (document.metadata["file"], document.metadata["loud"]) == ("a.TXT", True)
    assert "UnicodeDecodeError" in reader.skipped[0].reason


def test_a_package_adds_a_reader_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "loud-1.dist-info").mkdir()
    (tmp_path / "loud-1.dist-info/METADATA").write_text("Name: loud\nVersion: 1\n")
    (tmp_path / "loud-1.dist-info/entry_points.txt").write_text(
        f"[treadle.readers]\n.loud = {__name__}:Shouter\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert load(tmp_path / "a.loud", "hey")[0].text == "HEY"
