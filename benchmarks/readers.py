"""Compares treadle's readers with LlamaIndex's and MarkItDown's: facts kept, and pages a second.

    uv run --with "markitdown[all]" --with llama-index-readers-file --with docx2txt --with xlrd \
        --with ebooklib --with html2text --with nbconvert python benchmarks/readers.py FILES OLMOCR

FILES holds the test files of Docling, MarkItDown and Unstructured, and OLMOCR is
`olmocr/bench/sample_data` of allenai/olmocr. LibreOffice must be installed.

For PDFs, and for the same pages as scans, a fact is one of olmOCR's checks that a passage is
present or that two are in order. For the rest, it is a distinct word or number that a person sees:
on the pages that LibreOffice prints, or else in the file's own text. A page is then 3,000
characters. A file that a reader refuses keeps no facts, and counts for no pages or time.
"""

import argparse
import email.policy
import json
import logging
import os
import re
import subprocess
import tempfile
import time
import unicodedata
import warnings
import zipfile
from difflib import SequenceMatcher
from pathlib import Path

import olefile
import pypdfium2
from bs4 import UnicodeDammit
from selectolax.lexbor import LexborHTMLParser

KINDS = {
    "docx": "Word", "doc": "older Word, RTF", "rtf": "older Word, RTF", "pptx": "PowerPoint",
    "ppt": "older PowerPoint", "xlsx": "Excel", "xls": "older Excel", "odt": "OpenDocument",
    "odp": "OpenDocument", "ods": "OpenDocument", "html": "HTML", "epub": "EPUB", "eml": "mail",
    "msg": "Outlook mail", "ipynb": "notebooks",
}  # fmt: skip
LARGEST = 300_000  # bytes; LibreOffice takes minutes to print the rest


def readers():
    from llama_index.core import SimpleDirectoryReader as Theirs
    from markitdown import MarkItDown

    from treadle import SimpleDirectoryReader

    def joined(reader):
        return lambda file: "\n".join(d.text for d in reader(input_files=[file]).load_data())

    converter = MarkItDown()
    return {
        "treadle": joined(SimpleDirectoryReader),
        "LlamaIndex": joined(Theirs),
        "MarkItDown": lambda file: converter.convert(file).text_content,
    }


def words(text):
    return re.findall(r"[^\W\d_]+|\d+", unicodedata.normalize("NFKC", text).casefold())


def shown(markup):
    page = LexborHTMLParser(markup)
    page.strip_tags(["script", "style", "head", "noscript", "template", "svg", "nav"])
    return page.text(separator=" ")


def own_text(file):
    if file.suffix == ".html":
        return shown(UnicodeDammit(file.read_bytes()).unicode_markup)
    if file.suffix == ".epub":
        book = zipfile.ZipFile(file)
        return " ".join(shown(book.read(n)) for n in book.namelist() if n.endswith("html"))
    if file.suffix == ".ipynb":
        return " ".join("".join(cell["source"]) for cell in json.loads(file.read_bytes())["cells"])
    if file.suffix == ".msg":
        mail = olefile.OleFileIO(file)
        wanted = [path for path in mail.listdir() if re.search("_(0037|1000|0C1A|3707)", path[-1])]
        codecs = ["utf-16" if path[-1].endswith("F") else "cp1252" for path in wanted]
        streams = zip(map(mail.openstream, wanted), codecs, strict=True)
        return " ".join(stream.read().decode(codec, "ignore") for stream, codec in streams)
    mail = email.message_from_bytes(file.read_bytes(), policy=email.policy.default)
    parts = [mail.get_body(), *mail.iter_attachments()]
    texts = [part.get_content() for part in parts if part and part.get_content_maintype() == "text"]
    return " ".join([*(str(mail[name] or "") for name in ("Subject", "From")), *map(shown, texts)])


def seen(file, scratch):
    """The text that a person sees, and its pages."""
    if file.suffix in (".html", ".epub", ".ipynb", ".msg", ".eml"):
        return (text := own_text(file)), len(text) / 3000
    printed = scratch / file.suffix[1:] / f"{file.stem}.pdf"
    pages = pypdfium2.PdfDocument(printed)
    return " ".join(page.get_textpage().get_text_range() for page in pages), len(pages)


def cases_of(folder, scratch):
    """Each file's kind, path and pages, and a function that tells which facts a text keeps."""
    found = (f for f in sorted(folder.rglob("*")) if "groundtruth" not in f.parts and f.is_file())
    files = {f.name: f for f in found if f.suffix[1:] in KINDS and f.stat().st_size < LARGEST}
    for suffix in ("docx", "doc", "rtf", "pptx", "ppt", "xlsx", "xls", "odt", "odp", "ods"):
        if not (scratch / suffix).exists():
            batch = [file for file in files.values() if file.suffix == f".{suffix}"]
            command = ["soffice", "--headless", "--convert-to", "pdf", "--outdir", scratch / suffix]
            subprocess.run([*command, *batch], capture_output=True)
    for file in files.values():
        try:
            text, pages = seen(file, scratch)
        except (OSError, ValueError, LookupError, AttributeError, pypdfium2.PdfiumError):
            continue  # damaged or locked on purpose
        facts = set(words(text))
        yield (
            KINDS[file.suffix[1:]],
            file,
            pages,
            lambda t, f=facts: map(set(words(t)).__contains__, f),
        )


def place(passage, text):
    """Where nearly all of a passage is in a text, or -1."""
    passage = "".join(words(passage))
    block = SequenceMatcher(None, text, passage, autojunk=False).find_longest_match()
    near = text[max(block.a - block.b, 0) :][: len(passage)]
    return block.a if SequenceMatcher(None, near, passage, autojunk=False).ratio() >= 0.95 else -1


def checked_pages(folder, scratch):
    checks = [json.loads(line) for line in (folder / "dataset.jsonl").open() if line.strip()]
    for name in dict.fromkeys(check["pdf"] for check in checks):
        own = [c for c in checks if c["pdf"] == name and c["type"] in ("present", "order")]

        def kept(text, own=own):
            text = "".join(words(text))
            for check in own:
                if check["type"] == "present":
                    yield place(check["text"], text) >= 0
                else:
                    yield 0 <= place(check["before"], text) < place(check["after"], text)

        if own:
            file, scan = folder / "pdfs" / name, scratch / f"{Path(name).stem}.png"
            pypdfium2.PdfDocument(file)[0].render(200 / 72).to_pil().save(scan)
            yield from (("PDF", file, 1, kept), ("scans", scan, 1, kept))


def main(arguments, scratch):
    cases = [*checked_pages(arguments.olmocr, scratch), *cases_of(arguments.files, scratch)]
    contestants = readers()
    print(f"| kind | files | facts | {' | '.join(contestants)} |\n|{'---|' * 6}")
    for kind in dict.fromkeys(["PDF", "scans", *KINDS.values()]):
        own = [case[1:] for case in cases if case[0] == kind and kind not in arguments.skip]
        cells, results = [], []
        for name, read in contestants.items():
            results, pages, seconds = [], 0, 1e-9
            for number, (file, length, kept) in enumerate(own[:1] + own):  # one warms it up
                with tempfile.TemporaryDirectory() as os.environ["TREADLE_HOME"]:
                    started = time.perf_counter()
                    try:
                        text = read(file)
                    except Exception:  # noqa: BLE001 - each peer refuses in its own way
                        text = ""
                    took = time.perf_counter() - started
                if number:
                    results += (facts := list(kept(text)))
                    pages, seconds = pages + length * any(facts), seconds + took * any(facts)
                    if arguments.each:
                        print(name, file.name, sum(facts), len(facts), f"{took:.2f}")
            cells.append(f"{sum(results) / max(len(results), 1):.1%}, {pages / seconds:.3g}")
        print(f"| {kind} | {len(own)} | {len(results):,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path)
    parser.add_argument("olmocr", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the printed pages")
    parser.add_argument("--skip", nargs="*", default=[], help="kinds to leave out")
    parser.add_argument("--each", action="store_true", help="show each file's figures")
    given = parser.parse_args()
    logging.disable()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        main(given, given.keep or Path(folder))
