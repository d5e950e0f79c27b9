from base64 import b64encode

import pytest

from treadle import CompletionResponse, InputError, LlavaCompletionPack
from treadle.testing import ScriptedLLM

GIF = b"GIF89a"


def test_a_path_bytes_or_a_url_goes_to_the_model_with_the_prompt(tmp_path):
    (file := tmp_path / "cat.gif").write_bytes(GIF)
    data_url, url = f"data:image/gif;base64,{b64encode(GIF).decode()}", "https://a.example/cat.gif"
    llm = ScriptedLLM(lambda _: " A cat.")
    for image in (file, str(file), GIF, data_url, url):
        pack = LlavaCompletionPack(image, llm)
        response = pack.run("What is it?")
        assert isinstance(response, CompletionResponse) and response.text == "A cat."
        assert pack.get_modules() == {"llm": llm, "image_url": image}
    sent = [(r.messages[0].images[0].as_url(), r.messages[0].content) for r in llm.requests]
    assert sent == [(image, "What is it?") for image in [*[data_url] * 4, url]]


@pytest.mark.parametrize(
    ("image", "prompt", "message"),
    [
        ("none.png", "What?", "no image file"),
        (b"text", "What?", "not a PNG"),
        (None, "What?", "path, bytes or a URL"),
        (GIF, " ", "prompt"),
    ],
)
def test_bad_input_is_refused(image, prompt, message):
    with pytest.raises(InputError, match=message):
        LlavaCompletionPack(image, ScriptedLLM([])).run(prompt)
