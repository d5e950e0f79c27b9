"""Reads the text in photos, scans and screenshots, by themselves or inside a document."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from io import BytesIO

from PIL import Image, ImageOps

from treadle.retrieval.readers.parts import MAX_OCR_PAGES, Part, UnreadableFile, on_ocr_page

MAX_PIXELS = 250_000_000
FEWEST_LINES = 3  # in a picture that stands beside other text, which may be only a logo or a photo
_ENOUGH, _SMALLEST = 4_000_000, 100_000  # pixels: as many as OCR can use; fewer than an icon's
_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF")
_CAPTION = 100  # characters


def read_picture(data: bytes) -> list[Part]:
    """The text of a picture, or of each page of a TIFF."""
    from treadle.retrieval.readers.ocr.pages import read_page

    picture = _opened(data)
    pages = getattr(picture, "n_frames", 1) if picture.format == "TIFF" else 1
    if pages > MAX_OCR_PAGES:
        raise UnreadableFile(f"has over {MAX_OCR_PAGES:,} pages for OCR; split it into parts")
    parts = []
    for number in range(pages):
        on_ocr_page.get()(number, pages)
        picture.seek(number)
        parts.append(replace(read_page(_as_shown(picture)), page=number + 1 if pages > 1 else None))
    return parts


def read_illustrations(hosts: Sequence[tuple[Part, Sequence[bytes]]]) -> Iterator[Part]:
    """The text in the pictures of each of these parts. Icons and drawings are passed over."""
    found = {}
    for host, pictures in hosts:
        for data in pictures:
            try:
                if data not in found and math.prod((picture := _opened(data)).size) >= _SMALLEST:
                    found[data] = host, picture
            except OSError:  # a format that holds no pixels
                continue
    for number, (host, picture) in enumerate(list(found.values())):
        from treadle.retrieval.readers.ocr.pages import read_page

        if number == MAX_OCR_PAGES:
            yield Part("", unread=f"has pictures past the first {MAX_OCR_PAGES:,}")
            return
        on_ocr_page.get()(number, len(found))
        try:
            with picture:
                part = read_page(
                    _as_shown(picture), FEWEST_LINES if len(host.text) > _CAPTION else 1
                )
        except (OSError, UnreadableFile):
            part = Part("", unread="has a picture that is damaged or too large")
        if part.text or part.unread:
            yield replace(part, page=host.page, title=host.title)


def page_of(data: bytes, number: int) -> Image.Image:
    """A picture, or a page of a TIFF, as OCR is given it."""
    (picture := _opened(data)).seek(number - 1)
    return _as_shown(picture)


def _opened(data: bytes) -> Image.Image:
    Image.MAX_IMAGE_PIXELS = None  # this is a helper process, and `_as_shown` has the limit
    return Image.open(BytesIO(data), formats=_FORMATS)


def _as_shown(picture: Image.Image) -> Image.Image:
    """The picture upright, in RGB on white, and no larger than is of use."""
    if (pixels := math.prod(picture.size)) > MAX_PIXELS:
        raise UnreadableFile(f"has over {MAX_PIXELS // 10**6} million pixels; scale it down")
    length = max(picture.height / picture.width / 2, 1)
    factor = max(round(math.sqrt(pixels / _ENOUGH / length)), 1)
    width = picture.width // factor
    picture.draft("RGB", (width, picture.height // factor))  # a JPEG is decoded that much faster
    across, down = map(float, picture.info.get("dpi", (1, 1)))
    if picture.mode.startswith(("I", "F")):
        wide = picture.convert("F")
        picture = wide.point(lambda value: value * (255 / (wide.getextrema()[1] or 1)))  # type: ignore[operator]
    shown = ImageOps.exif_transpose(picture)
    if shown.has_transparency_data:
        shown = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown.convert("RGBA"))
    shown = shown.convert("RGB").reduce(max(picture.width // max(width, 1), 1))
    if down and 1.5 < across / down < 2.5:  # a fax's pixels are twice as tall as wide
        shown = shown.resize((shown.width, 2 * shown.height))
    return shown
