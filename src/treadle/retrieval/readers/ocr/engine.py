"""Finds and reads the lines of text in a picture, with the models that RapidOCR ships."""

import math
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from treadle.retrieval.readers.boxes import Box

_GLANCE, _FULL_LOOK, _MOST = 250_000, 1_500_000, 12_000_000  # pixels in which lines are sought
_SURE = 0.8  # the model's confidence in a line, below which it is usually wrong
_PADDING = 0.12  # of its height, that a found line has above and below its letters


class Reading(NamedTuple):
    """The lines that were read, with the picture set upright, and how many could not be."""

    lines: list[tuple[Box, str]]
    illegible: int = 0
    angle: float = 0.0
    """The direction in which the text runs, in radians."""


def read_lines(picture: Image.Image, fewest: int) -> Reading:
    """The text in an RGB picture, or none if a quick look finds under `fewest` lines."""
    length = max(picture.height / picture.width / 2, 1)  # a screenshot may be of a long page
    if len(_outlines(picture, _GLANCE * length, enlarges=False)) < fewest:
        return Reading([])
    outlines = _outlines(picture, _FULL_LOOK * length)
    if not outlines:
        return Reading([])
    pixels, angle = np.asarray(picture)[:, :, ::-1], _slope(outlines)
    longest = sorted(outlines, key=lambda outline: -np.ptp(outline, axis=0).max())[:3]

    def sureness(turn: float) -> float:
        return sum(_read(pixels, outline, turn)[2] for outline in longest) / len(longest)

    if (upright := sureness(angle)) < 0.95 and sureness(angle + math.pi) > upright:
        angle += math.pi
    found = [_read(pixels, outline, angle) for outline in outlines]
    lines = [(box, text) for box, text, score in found if text and score >= _SURE]
    lost = [box for box, _, score in found if score < _SURE and box.width > 4 * box.height]
    if sum(box.width for box in lost) > sum(box.width for box, _ in lines):
        return Reading([], len(found))  # in a script that it lacks, the rest only looks like text
    return Reading(lines, len(lost), angle)


@cache
def _settings() -> Any:
    from rapidocr import RapidOCR

    # Each model is named, so that RapidOCR never looks for one to download.
    folder = files("rapidocr") / "models"
    return RapidOCR(
        params={
            "Global.log_level": "critical",
            "Det.model_path": str(folder / "PP-OCRv6_det_small.onnx"),
            "Det.limit_side_len": 32,
            "Det.max_candidates": 5000,
            "Rec.model_path": str(folder / "PP-OCRv6_rec_small.onnx"),
            "EngineConfig.onnxruntime.enable_cpu_mem_arena": True,
        }
    ).cfg


@cache
def _detector() -> Any:
    from rapidocr.ch_ppocr_det import TextDetector

    settings = _settings()
    settings.Det.engine_cfg = settings.EngineConfig.onnxruntime
    return TextDetector(settings.Det)


@cache
def _recogniser() -> Any:
    from rapidocr.ch_ppocr_rec import TextRecognizer

    settings = _settings()
    settings.Rec.engine_cfg, settings.Rec.font_path = settings.EngineConfig.onnxruntime, None
    return TextRecognizer(settings.Rec)


def _outlines(picture: Image.Image, most: float, *, enlarges: bool = True) -> list[np.ndarray]:
    """The four corners of each line of text."""
    scale = min(math.sqrt(min(most, _MOST) / (picture.width * picture.height)), 1 + enlarges)
    size = [max(32, round(side * scale / 32) * 32) for side in picture.size]
    small = picture.resize((size[0], size[1]), Image.Resampling.BILINEAR, reducing_gap=2)
    boxes = _detector()(np.asarray(small)[:, :, ::-1]).boxes
    return [] if boxes is None else list(boxes * np.divide(picture.size, size))


def _slope(outlines: list[np.ndarray]) -> float:
    """The direction in which most of the text runs, either forwards or backwards."""
    sides = [max(c[1] - c[0], c[3] - c[0], key=np.linalg.norm) for c in outlines]
    weights = np.linalg.norm(sides, axis=1)
    angles = np.array([(math.atan2(y, x) + math.pi / 4) % math.pi - math.pi / 4 for x, y in sides])
    order = np.argsort(angles)
    usual = float(angles[order][np.searchsorted(np.cumsum(weights[order]), weights.sum() / 2)])
    heights = [min(np.linalg.norm(c[[1, 3]] - c[0], axis=1)) for c in outlines]
    if long := list(angles[(weights > 6 * np.array(heights)) & (abs(angles - usual) < 0.3)]):
        return float(np.median(long))
    return round(usual / (math.pi / 2)) * math.pi / 2  # the outline of a short word is askew


def _read(pixels: np.ndarray, outline: np.ndarray, angle: float) -> tuple[Box, str, float]:
    """A line's place and text, and the confidence in it, where the text runs at `angle`."""
    from rapidocr.ch_ppocr_rec import TextRecInput
    from rapidocr.utils.process_img import get_rotate_crop_image

    cos, sin = math.cos(angle), math.sin(angle)
    turned = outline @ np.array([[cos, -sin], [sin, cos]])
    sides = np.roll(turned, -1, axis=0) - turned  # clockwise, so the top one runs to the right
    first = int(np.argmax(sides[:, 0] / (np.linalg.norm(sides, axis=1) + 1e-9)))
    crop = get_rotate_crop_image(pixels, np.roll(outline, -first, axis=0).astype(np.float32))
    found = _recogniser()(TextRecInput(crop))
    middle, half = turned[:, 1].mean(), np.linalg.norm(sides[first - 1]) * (0.5 - _PADDING)
    box = Box(*map(float, (turned[:, 0].min(), middle - half, turned[:, 0].max(), middle + half)))
    return box, found.txts[0].strip(), float(found.scores[0])
