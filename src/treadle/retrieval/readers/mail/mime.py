"""Reads `.eml` files and mailboxes."""

import email.policy
import mimetypes
import re
from collections.abc import Iterator
from email.message import EmailMessage
from email.utils import parsedate_to_datetime
from itertools import pairwise
from typing import cast

import webencodings  # type: ignore[import-untyped]

from treadle.retrieval.readers.content import MAX_NESTING
from treadle.retrieval.readers.mail.message import TOO_DEEP, Message
from treadle.retrieval.readers.parts import Part, UnreadableFile, check_length, damaged, inside
from treadle.retrieval.readers.text import decode

_HEADERS = ("Subject", "From", "To", "Cc", "Bcc", "Reply-To", "Date")
_NEXT_MESSAGE = re.compile(rb"^From (?:\S+ +.*\d:\d\d.*|-? *\r?)\n(?=[\w-]+:)", re.MULTILINE)
_QUOTED_FROM = re.compile(rb"^>(?=>*From )", re.MULTILINE)
_SIGNATURE = re.compile(r"application/(x-)?(pkcs7|pgp)-signature")
_ENCRYPTED = re.compile(r"multipart/encrypted|application/(x-)?pkcs7-mime")


def read_eml(data: bytes) -> list[Part]:
    """A mail and its attachments."""
    parsed = email.message_from_bytes(
        data.removeprefix(b"\xef\xbb\xbf").lstrip(), policy=email.policy.default
    )
    return list(_message(parsed, 0).parts())


def read_mbox(data: bytes) -> list[Part]:
    """Each mail of a mailbox in turn. One that is damaged costs only itself."""
    marks = [mark.span() for mark in _NEXT_MESSAGE.finditer(data)] or [(0, 0)]
    parts, length = [], 0
    for number, ((_, start), (end, _)) in enumerate(pairwise([*marks, (len(data), 0)]), 1):
        try:
            found = read_eml(_QUOTED_FROM.sub(b"", data[start:end]))
        except (UnreadableFile, ValueError, LookupError, RecursionError) as error:
            reason = error if isinstance(error, UnreadableFile) else damaged(error)
            found = [Part("", unread=str(reason))]
        parts += [inside(f"message {number}", part) for part in found]
        check_length(length := length + sum(len(part.text) for part in found))
    return parts


def _message(parsed: EmailMessage, depth: int) -> Message:
    if depth > MAX_NESTING:
        return Message({}, unread=TOO_DEEP)
    message = Message({name: _header(parsed, name) for name in _HEADERS})
    for part in _shown(parsed):
        kind, name = part.get_content_type(), " ".join((part.get_filename() or "").split())
        is_attached = part.is_attachment() or bool(name)
        if _ENCRYPTED.fullmatch(kind):
            message.unread = "is encrypted; save a decrypted copy"
        elif part.is_multipart():
            for inner in part.iter_parts() if kind in ("message/rfc822", "message/global") else ():
                held = _message(cast(EmailMessage, inner), depth + 1)
                message.attachments.append((name or held.headers.get("Subject") or "mail", held))
        elif kind == "text/html" and not is_attached:
            message.add_html(_text(part))
        elif kind.startswith("text/") and not is_attached:
            message.body.append(_text(part))
        elif kind.startswith("image/") and not part.is_attachment() and part["Content-ID"]:
            message.pictures.append(_content(part))
        elif not _SIGNATURE.fullmatch(kind):
            if "." not in name:
                name = (name or "unnamed") + (mimetypes.guess_extension(kind) or "")
            message.attachments.append((name, _content(part)))
    return message


def _shown(part: EmailMessage) -> Iterator[EmailMessage]:
    """The parts that a mail program shows. Of alternatives that is HTML, which keeps tables."""
    if part.get_content_maintype() != "multipart" or part.get_content_subtype() == "encrypted":
        yield part
        return
    if not part.is_multipart():  # its boundary is missing
        part.set_type("text/plain")
        yield part
        return
    choices = [list(_shown(cast(EmailMessage, inner))) for inner in part.iter_parts()]
    if part.get_content_subtype() == "alternative":
        forms = [c for c in choices if c and c[0].get_content_type() in ("text/plain", "text/html")]
        filled = [form for form in forms if _content(form[0]).strip()]
        best = max(filled, key=lambda form: form[0].get_content_subtype() == "html", default=None)
        choices = [choice for choice in choices if choice is best or choice not in forms]
    for choice in choices:
        yield from choice


def _header(parsed: EmailMessage, name: str) -> str:
    raw = [value for key, value in parsed.raw_items() if key.lower() == name.lower()]
    # As a subject, since the parser of addresses drops or fails on many a real one.
    unfolded = (decode(" ".join(x.split()).encode("utf-8", "surrogateescape")) for x in raw)
    text = ", ".join(email.policy.default.header_factory("Subject", each) for each in unfolded)
    try:
        return str(parsedate_to_datetime(text)) if name == "Date" else text
    except ValueError:
        return text


def _content(part: EmailMessage) -> bytes:
    return cast(bytes, part.get_payload(decode=True) or b"")


def _text(part: EmailMessage) -> str:
    declared = part.get_content_charset()
    known = webencodings.lookup(declared) if declared else None  # as browsers read such labels
    text = decode(_content(part), known and known.codec_info.name)
    if str(part.get_param("format")).lower() == "flowed":
        joint = "" if str(part.get_param("delsp")).lower() == "yes" else " "
        text = re.sub(r"(?<!^--) \n(?:>+ ?| )?(?=.)", joint, text, flags=re.MULTILINE)
    return text
