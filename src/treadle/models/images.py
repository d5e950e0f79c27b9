"""Getting an image's bytes, within a size limit, and telling its format from them."""

import logging
import re
from base64 import urlsafe_b64decode
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

from treadle.support.errors import InputError

MAX_IMAGE_BYTES = 20 * 2**20
_DOWNLOAD_SECONDS = 60
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}
_is_downloading = ContextVar("treadle_downloading_image", default=False)

# The client logs each whole URL, and that of an image often holds a signature.
logging.getLogger("httpx2").addFilter(lambda _: not _is_downloading.get())


def _kind(data: bytes) -> str | None:
    return next((k for k, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def identify(data: bytes | str, name: str) -> tuple[bytes, str]:
    """The bytes and media type of an image given raw or in base64. Errors call it `name`."""
    data = data.encode() if isinstance(data, str) else bytes(data)
    if not _kind(data) and len(data) <= 2 * MAX_IMAGE_BYTES:
        with suppress(ValueError):
            data = decoded if _kind(decoded := urlsafe_b64decode(data)) else data
    if len(data) > MAX_IMAGE_BYTES:
        raise InputError(f"{name} is over the limit of {MAX_IMAGE_BYTES >> 20} MiB. Scale it down.")
    if not (kind := _kind(data)):
        raise InputError(f"{name} is not a PNG, JPEG, GIF or WebP image. Convert it to one.")
    return data, kind


def read(path: Path) -> bytes:
    """A file's bytes, or just enough of them to show that it is too large."""
    if not path.is_file():
        raise InputError(f"There is no image file at {str(path)!r}. Check the path.")
    try:
        with path.open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise InputError(f"The image {str(path)!r} can't be read: {error.strerror}.") from error


async def download(url: str) -> bytes:
    """The image at an address."""
    import asyncio

    import httpx2

    data = bytearray()
    name = f"The file at {re.sub(r'//[^/]*@', '//', url.partition('?')[0])!r}"
    token = _is_downloading.set(True)
    try:
        async with (
            asyncio.timeout(_DOWNLOAD_SECONDS),
            httpx2.AsyncClient(follow_redirects=True, timeout=None) as client,
            client.stream("GET", url) as response,
        ):
            async for part in response.raise_for_status().aiter_bytes():
                data += part
                if len(data) > MAX_IMAGE_BYTES:
                    break
    except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError) as error:
        refused = isinstance(error, httpx2.HTTPStatusError)
        reason = f"status {response.status_code}" if refused else type(error).__name__
        raise InputError(
            f"{name} can't be downloaded ({reason}). Check the address, or pass the image's path."
        ) from None
    finally:
        _is_downloading.reset(token)
    return identify(bytes(data), name)[0]
