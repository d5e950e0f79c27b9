"""Reads Outlook's `.msg` files, in which each property of a mail is a stream named by its number.

The numbers are those of Microsoft's [MS-OXPROPS].
"""

import io
import struct
from datetime import UTC, datetime, timedelta

import compressed_rtf  # type: ignore[import-untyped]
import olefile  # type: ignore[import-untyped]
import webencodings  # type: ignore[import-untyped]

from treadle.retrieval.readers.content import MAX_NESTING
from treadle.retrieval.readers.mail.message import TOO_DEEP, Message
from treadle.retrieval.readers.parts import Part
from treadle.retrieval.readers.text import decode

_SUBJECT, _CLASS, _BODY, _RTF, _HTML = 0x0037, 0x001A, 0x1000, 0x1009, 0x1013
_SENT, _RECEIVED, _CODE_PAGE, _ROLE = 0x0039, 0x0E06, 0x3FFD, 0x0C15
_SENDER, _SENDER_ADDRESS = (0x0C1A, 0x0042), (0x5D01, 0x0C1F, 0x0065)
_NAME, _ADDRESS, _ROLES = 0x3001, (0x39FE, 0x3003), {1: "To", 2: "Cc", 3: "Bcc"}
_FILE_NAME, _CONTENT, _CONTENT_ID, _STARTS, _ENDS = (
    (0x3707, 0x3704, _NAME),
    0x3701,
    0x3712,
    0x60,
    0x61,
)


def read_msg(data: bytes) -> list[Part]:
    """A mail and its attachments."""
    return list(_message(_Folder(olefile.OleFileIO(io.BytesIO(data)), [], 32), 0).parts())


class _Folder:
    """The properties of a mail, a recipient or an attachment. Numbers follow its `header`."""

    def __init__(self, file: olefile.OleFileIO, path: list[str], header: int = 8) -> None:
        self._file, self._path = file, path
        entry = file.root
        for name in path:
            entry = entry.kids_dict[name.lower()]
        self._names = set(entry.kids_dict)
        fixed = self._stream("__properties_version1.0")[header:]
        records = struct.iter_unpack("<2xH4xQ", fixed[: len(fixed) // 16 * 16])
        self.numbers: dict[int, int] = dict(records)

    def folders(self, prefix: str, header: int = 8) -> list["_Folder"]:
        names = sorted(name for name in self._names if name.startswith(prefix))
        return [_Folder(self._file, [*self._path, name], header) for name in names]

    def data(self, number: int, kind: int = 0x0102) -> bytes:
        return self._stream(f"__substg1.0_{number:04x}{kind:04x}")

    def text(self, *numbers: int) -> str:
        """The first of these properties that has text."""
        known = webencodings.lookup(f"windows-{self.numbers.get(_CODE_PAGE, 0) & 0xFFFF}")
        for number in numbers:
            if wide := self.data(number, 0x1F):
                return decode(wide, "utf-16-le").rstrip("\0")
            if narrow := self.data(number, 0x1E).rstrip(b"\0"):
                return decode(narrow, known and known.codec_info.name)
        return ""

    def time(self, *numbers: int) -> str:
        for ticks in filter(None, map(self.numbers.get, numbers)):
            return str(datetime(1601, 1, 1, tzinfo=UTC) + timedelta(seconds=ticks // 10**7))
        return ""

    def _stream(self, name: str) -> bytes:
        return (
            bytes(self._file.openstream([*self._path, name]).read()) if name in self._names else b""
        )


def _message(folder: _Folder, depth: int) -> Message:
    if depth > MAX_NESTING:
        return Message({}, unread=TOO_DEEP)
    sender = _person(folder.text(*_SENDER), folder.text(*_SENDER_ADDRESS))
    message = Message({"Subject": folder.text(_SUBJECT), "From": sender})
    people = folder.folders("__recip_version")
    for number, role in _ROLES.items():
        named = (each for each in people if each.numbers.get(_ROLE, 1) & 3 == number)
        message.headers[role] = ", ".join(_person(p.text(_NAME), p.text(*_ADDRESS)) for p in named)
    message.headers["Date"] = folder.time(_SENT, _RECEIVED)
    message.headers |= {"Starts": folder.time(_STARTS), "Ends": folder.time(_ENDS)}
    _add_body(message, folder)
    for each in folder.folders("__attach_version"):
        name, content = " ".join(each.text(*_FILE_NAME).split()) or "unnamed", each.data(_CONTENT)
        if folder.text(_CLASS).lower().endswith("multipartsigned"):  # the whole mail is in here
            message.attachments.append(("signed.eml", content))
        elif inner := each.folders(f"__substg1.0_{_CONTENT:04x}000d", 24):
            message.attachments.append((name, _message(inner[0], depth + 1)))
        elif each.text(_CONTENT_ID) and name.lower().endswith((".png", ".jpg", ".jpeg", ".gif")):
            message.pictures.append(content)
        else:
            message.attachments.append((name, content))
    return message


def _add_body(message: Message, folder: _Folder) -> None:
    """Add the form of the body that keeps the most: HTML, RTF with a table, or plain text."""
    plain, packed = folder.text(_BODY), folder.data(_RTF)
    if markup := folder.text(_HTML) or decode(folder.data(_HTML).rstrip(b"\0")):
        message.add_html(markup)
    elif packed and (b"\\trowd" in (rtf := compressed_rtf.decompress(packed)) or not plain):
        from treadle.retrieval.readers.office.rtf import read_rtf

        message.body += [part.text for part in read_rtf(rtf)]
    else:
        message.body.append(plain)


def _person(name: str, address: str) -> str:
    """Inside a company, the address may be a path in its directory, which nobody is shown."""
    return f"{name} <{address}>".strip() if "@" in address and address != name else name or address
