"""What every reader returns, and how it refuses a file."""

import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from treadle.support.errors import InputError

MAX_FILE_BYTES, MAX_MAILBOX_BYTES = 200_000_000, 1_000_000_000
MAX_UNPACKED_BYTES = 500_000_000
MAX_CHARACTERS = 100_000_000  # 100,000 rows of 40 columns, each cell with its label
MAX_OCR_PAGES = 5000
MAX_TITLE = 120
LOCKED = "is locked with a password; save an unlocked copy"

on_ocr_page: ContextVar[Callable[[int, int], object]] = ContextVar("treadle_ocr_page", default=max)
"""A reader calls this before each page that OCR reads, with how many are done and how many there
are. That shows progress, and gives the page its own limit of time."""


@dataclass(frozen=True)
class Part:
    """The text of a page, a slide, a sheet or a whole file, and the title that it goes under.

    `headings` are those of earlier pages that it starts under. `unread` says what a person would
    see here and the text lacks, and reads on from "page 3" or the file's name, as in "has a picture
    that is too large for OCR". `metadata` is added to the document's.
    """

    text: str
    page: int | None = None
    title: str | None = None
    headings: str = ""
    is_ocr: bool = False
    unread: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Skipped:
    """A file that was left out, and why. With `is_partial`, the rest of it was read."""

    file: str
    reason: str
    is_partial: bool = False

    def __str__(self) -> str:
        return f"Skipped {'part of ' * self.is_partial}{self.file}: it {self.reason}."


class UnreadableFile(InputError):
    """A file gives no text. The message is the reason, and reads on from the file's name."""


def inside(place: str, part: Part) -> Part:
    """`part`, said to be in `place`, such as "message 3" of a mailbox."""
    inner = part.metadata.get("part")
    return replace(
        part, metadata={**part.metadata, "part": f"{place}, {inner}" if inner else place}
    )


def damaged(error: Exception) -> UnreadableFile:
    """The refusal of a file on which its reader raised `error`."""
    if isinstance(error, MemoryError):
        return UnreadableFile("needs too much memory to read; split it into parts")
    cause = f"{type(error).__name__}: {str(error).partition(' <_io.')[0][:200]}"
    return UnreadableFile(f"is damaged, or not what its name says ({cause})")


def check_length(characters: int) -> None:
    """Refuse a file whose text has grown past the limit."""
    if characters > MAX_CHARACTERS:
        raise UnreadableFile(f"holds over {MAX_CHARACTERS:,} characters; split it into parts")


def power_mark(raised: str) -> str:
    """What goes before raised text, so that ten cubed, or a year with a footnote, is no 103."""
    return "^" if re.match(r"[-+\u2212]?\d", raised) else ""


def struck_out(text: str) -> str:
    """Text with a line through it, kept apart from what replaces it."""
    return f" ~~{text.strip()}~~ " if text.strip() else text


def comment(text: str, author: str = "") -> str:
    """A remark in the margin, set off from the text that it is about."""
    said = " ".join(text.split())
    return f" [Comment{f' by {author}' if author else ''}: {said}]" if said else ""


def numbered(number: int, style: str) -> str:
    """The number of a list's item, in the `style` that begins with "1", "a", "A", "i" or "I"."""
    text = ""
    if style in ("a", "A") and 0 < number < 1000:
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    elif style in ("i", "I") and 0 < number < 4000:
        for digit, signs in zip(f"{number:04}", ("m  ", "cdm", "xlc", "ivx"), strict=True):
            n, (one, five, ten) = int(digit), list(signs)
            text += {4: one + five, 9: one + ten}.get(n, five * (n // 5) + one * (n % 5))
    return (text.upper() if style.isupper() else text) or str(number)


def opening_title(text: str) -> str | None:
    """The first line of `text`, if it is a heading or looks like one."""
    line, _, rest = text.lstrip().partition("\n")
    title = line.strip("# \t")
    is_bare = title[:1].isalnum() and title[-1] not in ".,;:。"
    is_heading = line.startswith("# ") or (is_bare and " | " not in title)  # or a table's header
    return title if is_heading and rest.strip() and len(title) <= MAX_TITLE else None
