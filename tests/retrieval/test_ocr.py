import io

import docx
import numpy as np
import pypdfium2
import pytest
from PIL import Image

from treadle import MockEmbedding, Passage, SimpleDirectoryReader, VectorStoreIndex

from .reading import load, pdf
from .test_pdf import drawn

RENT = "The rent is 1,450 euros a month."


def scan(page):
    """The top of a page, as a picture."""
    return (
        pypdfium2.PdfDocument(pdf(page))[0].render(2, crop=(0, 560, 100, 0)).to_pil().convert("RGB")
    )


def saved(picture, kind, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(("kind", "turn"), [("png", 0), ("jpeg", 90), ("tiff", 180), ("webp", 4)])
def test_a_picture_is_read_whichever_way_up_it_is(tmp_path, kind, turn):
    picture = scan([RENT]).rotate(turn, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    (document,) = load(tmp_path / f"a.{kind}", saved(picture, kind))
    assert (document.text, document.metadata["ocr"]) == (RENT, True)


def test_only_the_scanned_page_is_read_by_ocr_and_its_citation_says_so(tmp_path):
    both = pypdfium2.PdfDocument(pdf(["The contract follows."]))
    both.import_pages(pypdfium2.PdfDocument(saved(scan([RENT]), "pdf", resolution=144)))
    both.save(tmp_path / "lease.pdf")
    index = VectorStoreIndex([], embed_model=MockEmbedding(8))
    index.sync(tmp_path)
    hits = index.as_retriever().retrieve("rent")
    cited = {each.quote: each.cited_as(1).source for hit in hits for each in Passage.all_in(hit)}
    assert cited == {"The contract follows.": "lease.pdf, page 1", RENT: "lease.pdf, page 2 (OCR)"}


def test_a_scanned_table_keeps_its_labels(tmp_path):
    rows = [["Item", "Price", "Stock"], ["Rope", "12.50", "14"], ["Tent", "140.00", "3"]]
    (document,) = load(tmp_path / "a.png", saved(scan(drawn(rows)), "png"))
    assert document.text.endswith("Item: Tent; Price: 140.00; Stock: 3")


def test_a_page_is_never_read_twice(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_HOME", str(tmp_path / "home"))
    first = scan(["Page one of the fax."])
    load(tmp_path / "a.png", saved(first, "png"))
    (kept,) = (tmp_path / "home/ocr").iterdir()
    kept.write_text(kept.read_text().replace("one", "ONE"))
    pages = load(
        tmp_path / "b.tif", saved(first, "tiff", save_all=True, append_images=[scan([RENT])])
    )
    assert [(p.metadata["page"], p.text) for p in pages] == [(1, "Page ONE of the fax."), (2, RENT)]


def test_a_scan_that_is_pasted_into_a_document_is_read(tmp_path):
    document = docx.Document()
    document.add_paragraph("See below.")
    document.add_picture(io.BytesIO(saved(scan([RENT]), "png")))
    document.save(tmp_path / "a.docx")
    found = [(each.text, "ocr" in each.metadata) for each in load(tmp_path / "a.docx")]
    assert found == [("See below.", False), (RENT, True)]


def test_a_photo_with_no_text_and_one_too_large_are_named(tmp_path):
    sky = np.linspace(0, 255, 900 * 1200 * 3).astype("uint8").reshape(900, 1200, 3)
    Image.fromarray(sky).save(tmp_path / "sky.jpg")
    Image.new("1", (20_000, 13_000)).save(tmp_path / "wall.png")
    reader = SimpleDirectoryReader(tmp_path)
    assert reader.load_data() == []
    reasons = [each.reason for each in reader.skipped]
    assert reasons == ["holds no text", "has over 250 million pixels; scale it down"]
