"""`Message` holds a mail from any kind of file, and is read into parts with its attachments."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from treadle.retrieval.readers.content import MAX_NESTING, attached
from treadle.retrieval.readers.html import read_html
from treadle.retrieval.readers.ocr.pictures import read_illustrations
from treadle.retrieval.readers.parts import MAX_TITLE, Part, inside

MAX_ATTACHMENTS = 1000
TOO_DEEP = f"has mail nested more than {MAX_NESTING} levels deep"


@dataclass
class Message:
    """A mail's headers and text, its attachments by name, and the pictures shown in its text."""

    headers: dict[str, str]
    body: list[str] = field(default_factory=list)
    attachments: list[tuple[str, "bytes | Message"]] = field(default_factory=list)
    pictures: list[bytes] = field(default_factory=list)
    unread: str = ""

    def add_html(self, markup: str) -> None:
        """Add to the body what this page shows."""
        self.body.append(read_html(markup)[0].text)

    def parts(self) -> Iterator[Part]:
        """The mail itself, and then each attachment. One that can't be read is named."""
        names = ", ".join(name for name, _ in self.attachments[:MAX_ATTACHMENTS])
        headers = {
            k: " ".join(v.split()) for k, v in (self.headers | {"Attachments": names}).items()
        }
        head = "\n".join(f"{name}: {value}" for name, value in headers.items() if value)
        text = "\n\n".join(filter(None, [head, *map(str.strip, self.body)])).replace("\r\n", "\n")
        title = headers.get("Subject", "")[:MAX_TITLE] or None
        yield (whole := Part(text, title=title, unread=self.unread))
        yield from read_illustrations([(whole, self.pictures)])
        for name, content in self.attachments[:MAX_ATTACHMENTS]:
            if isinstance(content, Message):
                yield from (inside(f"attachment {name}", part) for part in content.parts())
            else:
                yield from (replace(p, title=p.title or title) for p in attached(name, content))
        if len(self.attachments) > MAX_ATTACHMENTS:
            yield Part("", unread=f"has attachments past the first {MAX_ATTACHMENTS:,}")
