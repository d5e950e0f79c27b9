import io

import pytest
from PIL import Image, ImageDraw

from treadle import ChatMessage, ImageBlock, InputError, LocalLLM, TextBlock
from treadle.models.providers.local.weights import find_weights

VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def drawn(shape, colour, background="white"):
    image = Image.new("RGBA", (300, 300), background)
    getattr(ImageDraw.Draw(image), shape)((60, 60, 240, 240), fill=colour)
    return image


def ask(llm, data):
    blocks = [ImageBlock(image=data), TextBlock(text="What colour and shape is this?")]
    return llm.chat([ChatMessage(blocks=blocks)], max_tokens=16).message.content.lower()


def test_a_gguf_folder_with_an_mmproj_file_sees_a_blue_square_in_a_transparent_webp(tmp_path):
    weights = find_weights(VISION)
    (tmp_path / "vlm-Q8_0.gguf").symlink_to(weights.model)
    (tmp_path / "mmproj-vlm-Q8_0.gguf").symlink_to(weights.projector)
    (tmp_path / "mmproj-vlm-F16.gguf").touch()
    square = drawn("rectangle", "blue", background=(255, 0, 0, 0))
    answer = ask(LocalLLM(tmp_path), saved(square, "WEBP", lossless=True, exact=True))
    assert "blue" in answer and "square" in answer and "red" not in answer


def test_a_model_that_reads_only_text_refuses_an_image_and_names_one_that_sees():
    llm = LocalLLM("HuggingFaceTB/SmolLM2-135M-Instruct", threads=1)
    with pytest.raises(InputError, match=r"reads only text.*SmolVLM"):
        ask(llm, saved(drawn("ellipse", "red")))


def test_a_broken_image_is_refused():
    with pytest.raises(InputError, match="can't be decoded"):
        ask(LocalLLM(VISION), saved(drawn("ellipse", "red"))[:200])


def test_a_small_file_of_too_many_pixels_is_refused():
    with pytest.raises(InputError, match="80 million pixels"):
        ask(LocalLLM(VISION), saved(Image.new("1", (9000, 9000))))
