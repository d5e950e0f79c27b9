"""Images are prepared here so that llama.cpp reads them as a person would see them."""

import asyncio
import io
from collections.abc import Sequence
from typing import Any

from treadle.models.messages import ImageBlock
from treadle.support.errors import InputError

_MAX_PIXELS = 80_000_000
_LONGEST_EDGE = 2048


async def content(pieces: Sequence[str | ImageBlock]) -> str | list[dict[str, Any]]:
    """A turn's content, for llama.cpp, which is never given an address to fetch."""
    if all(isinstance(piece, str) for piece in pieces):
        return "".join(map(str, pieces))
    parts: list[dict[str, Any]] = []
    for piece in pieces:
        if isinstance(piece, str):
            parts.append({"type": "text", "text": piece})
        else:
            data, _ = await piece.load()
            image = ImageBlock(image=await asyncio.to_thread(_as_seen, data))
            parts.append({"type": "image_url", "image_url": {"url": image.as_url()}})
    return parts


def _as_seen(data: bytes) -> bytes:
    """An upright PNG on white: llama.cpp knows no WebP, camera orientation or transparency."""
    from PIL import Image, ImageOps

    try:
        with Image.open(io.BytesIO(data)) as given:
            if given.width * given.height > _MAX_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(given).convert("RGBA")
    except Image.DecompressionBombError:
        raise InputError(
            f"The image has over {_MAX_PIXELS // 10**6} million pixels. Scale it down."
        ) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError("The image can't be decoded. Check that its file is whole.") from error
    image.thumbnail((_LONGEST_EDGE, _LONGEST_EDGE))
    page, file = Image.new("RGB", image.size, "white"), io.BytesIO()
    page.paste(image, mask=image)
    page.save(file, "PNG", compress_level=1)
    return file.getvalue()
