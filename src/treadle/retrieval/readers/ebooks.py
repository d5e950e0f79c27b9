"""Reads EPUB books, which are web pages in a zip."""

from dataclasses import replace

from treadle.retrieval.readers.html import read_html
from treadle.retrieval.readers.office.package import Package, beside, find
from treadle.retrieval.readers.parts import MAX_TITLE, Part, UnreadableFile
from treadle.retrieval.readers.text import decode


def read_epub(data: bytes) -> list[Part]:
    """One part a chapter, in the order of reading, under the book's title."""
    package = Package(data)
    name = find(package.xml("META-INF/container.xml"), "rootfile")[0].get("full-path")
    book = package.xml(name)
    title = " ".join((book.findtext(".//{*}title") or "").split())[:MAX_TITLE] or None
    files = {item.get("id"): beside(name, item.get("href", "")) for item in find(book, "item")}
    ciphers = find(package.xml("META-INF/encryption.xml"), "CipherReference")
    locked = {beside("", cipher.get("URI", "")) for cipher in ciphers}
    authors = ", ".join(each.text for each in find(book, "creator") if each.text)
    parts = [Part(f"{title}\n{authors}", title=title)] if title and authors else []
    for entry in find(book, "itemref"):
        chapter = files.get(entry.get("idref"), "")
        if chapter in locked:
            raise UnreadableFile("is locked against copying (DRM)")
        if content := package.read(chapter):
            parts += [replace(part, title=title) for part in read_html(decode(content))]
        else:
            parts.append(Part("", unread=f"lacks its chapter {chapter!r}"))
    return parts
