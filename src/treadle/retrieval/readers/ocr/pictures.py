"""Reads the text in a photo, a scan or a screenshot."""

from importlib.resources import files
from io import BytesIO
from typing import Any

from PIL import Image

from treadle.retrieval.readers.parts import Part, UnreadableFile


def read_picture(data: bytes) -> list[Part]:
    """The text of a picture, by OCR."""
    from rapidocr import RapidOCR

    models = files("rapidocr") / "models"
    params = {
        "Global.log_level": "critical",
        "Det.model_path": str(models / "PP-OCRv6_det_small.onnx"),
        "Rec.model_path": str(models / "PP-OCRv6_rec_small.onnx"),
        "Cls.model_path": str(models / "ch_ppocr_mobile_v2.0_cls_mobile.onnx"),
    }
    engine: Any = RapidOCR(params=params)
    if not (lines := engine(Image.open(BytesIO(data)).convert("RGB")).txts):
        raise UnreadableFile("holds no text")
    return [Part("\n".join(lines), is_ocr=True)]
