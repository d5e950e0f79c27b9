from base64 import b64encode

import pytest

from treadle import ChatMessage, ImageBlock, InputError, StartEvent, StopEvent, Workflow, step

from .providers.wires import Reply, Server, red_square

PNG = red_square()


def test_an_image_is_the_same_from_bytes_base64_a_file_or_a_data_url(tmp_path):
    (file := tmp_path / "misnamed.jpg").write_bytes(PNG)
    url = f"data:image/png;base64,{b64encode(PNG).decode()}"
    for source in {"image": PNG}, {"image": b64encode(PNG)}, {"path": str(file)}, {"url": url}:
        block = ImageBlock(**source)
        assert (block.image, block.image_mimetype, block.as_url()) == (PNG, "image/png", url)


def test_setting_the_text_keeps_the_images():
    message = ChatMessage("Old", blocks=[ImageBlock(image=PNG)])
    message.content = "New"
    assert (message.content, message.images) == ("New", [ImageBlock(image=PNG)])
    assert ChatMessage.model_validate_json(message.model_dump_json()) == message


async def test_a_stored_image_outlives_its_file(tmp_path):
    class Look(Workflow):
        @step
        async def look(self, event: StartEvent) -> StopEvent:
            return StopEvent(result=ChatMessage(blocks=[ImageBlock(path=file)]))

    (file := tmp_path / "a.png").write_bytes(PNG)
    await Look(journal=tmp_path / "runs.db").run(run_id="r")
    file.unlink()
    assert (await Look(journal=tmp_path / "runs.db").run(run_id="r")).images[0].image == PNG


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        (lambda _: {}, "needs"),
        (lambda folder: {"url": (folder / "a.png").as_uri()}, "http"),
        (lambda folder: {"path": folder / "missing.png"}, "no image file"),
        (lambda _: {"path": __file__}, "not a PNG"),
        (lambda _: {"image": b""}, "not a PNG"),
        (lambda _: {"image": PNG + bytes(20 * 2**20)}, "20 MiB"),
    ],
)
def test_what_is_no_usable_image_is_refused(tmp_path, source, phrase):
    with pytest.raises(InputError, match=phrase):
        ImageBlock(**source(tmp_path))


@pytest.mark.parametrize(
    ("reply", "phrase"), [(Reply(status=404), "status 404"), (Reply(b"<html>"), "not a PNG")]
)
async def test_a_failed_download_is_named_and_logged_without_its_token(reply, phrase, caplog):
    caplog.set_level("INFO")
    with Server() as server, pytest.raises(InputError, match=f"/a.png'.*{phrase}"):
        server.replies = [reply]
        await ImageBlock(url=f"{server.url}/a.png?token=secret").load()
    assert "secret" not in caplog.text
