"""`Package` opens the zip of XML parts that an Office, OpenDocument or EPUB file is."""

import io
import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from lxml import etree  # type: ignore[import-untyped]

from treadle.retrieval.readers.kinds import COMPOUND_FILE
from treadle.retrieval.readers.parts import LOCKED, MAX_UNPACKED_BYTES, UnreadableFile

Element = Any


class Package:
    """The parts of a file, by name. Those that are written to, or opened by `edit`, are saved."""

    def __init__(self, data: bytes) -> None:
        if data.startswith(COMPOUND_FILE) and "EncryptedPackage".encode("utf-16-le") in data:
            raise UnreadableFile(LOCKED)
        self._data, self._zip = data, zipfile.ZipFile(io.BytesIO(data))
        if sum(member.file_size for member in self._zip.infolist()) > MAX_UNPACKED_BYTES:
            raise UnreadableFile(f"unpacks to over {MAX_UNPACKED_BYTES // 10**6} MB")
        self._members = {name.lower().replace("\\", "/"): name for name in self._zip.namelist()}
        self._changed: dict[str, Element | bytes] = {}
        if find(self.xml("META-INF/manifest.xml"), "encryption-data"):
            raise UnreadableFile(LOCKED)

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._members

    def names(self, *suffixes: str) -> list[str]:
        """The parts whose names end so."""
        return [name for name in self._members if name.endswith(suffixes)]

    def read(self, name: str) -> bytes:
        """A part's content, which is empty if the part is missing."""
        if (changed := self._changed.get(name.lower())) is not None:
            return changed if isinstance(changed, bytes) else bytes(etree.tostring(changed))
        return self._zip.read(self._members[name.lower()]) if name in self else b""

    def write(self, name: str, content: bytes) -> None:
        """Replace a part's content."""
        self._changed[name.lower()] = content

    def xml(self, name: str) -> Element:
        """A part's root element, which is empty if the part is missing or is no XML."""
        parser = etree.XMLParser(resolve_entities=False, recover=True, remove_comments=True)
        root = None
        with suppress(etree.XMLSyntaxError):
            root = etree.fromstring(self.read(name), parser)
        return etree.Element("missing") if root is None else root

    def edit(self, name: str) -> Element:
        """The same, to be changed in place."""
        root = self._changed[name.lower()] = self.xml(name)
        return root

    def saved(self) -> bytes:
        """The file with its changes."""
        if not self._changed:
            return self._data
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            for name, written in self._members.items():
                archive.writestr(written, self.read(name))
        return file.getvalue()

    def main(self) -> str:
        """The part at which an Office file starts."""
        return next(iter(self.linked("", "officeDocument")), "")

    def links(self, name: str) -> dict[str, str]:
        """The parts that the part `name` refers to, by the ids that it uses."""
        return {id_: target for id_, _, target in self._links(name)}

    def linked(self, name: str, *kinds: str) -> list[str]:
        """The parts of these kinds that the part `name` refers to."""
        return [target for _, kind, target in self._links(name) if kind in kinds]

    def _links(self, name: str) -> Iterator[tuple[str, str, str]]:
        folder, file = posixpath.split(name)
        for link in self.xml(posixpath.join(folder, "_rels", f"{file}.rels")):
            if (target := beside(name, link.get("Target", ""))) in self:
                yield link.get("Id"), link.get("Type", "").rpartition("/")[2], target


def beside(name: str, reference: str) -> str:
    """The part that `reference` names, as seen from the part `name`."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), unquote(reference))).lstrip(
        "/"
    )


def find(parent: Element, *names: str) -> list[Element]:
    """The elements with these names, in any namespace, since Strict OOXML has its own."""
    return list(parent.iter(*(f"{{*}}{name}" for name in names)))


def name_of(element: Element) -> str:
    """An element's name without its namespace."""
    return str(element.tag).rpartition("}")[2]


def value_of(element: Element | None, name: str) -> str:
    """An attribute in any namespace, or nothing. One with a namespace comes first."""
    if element is None:
        return ""
    found = (value for key, value in element.attrib.items() if key.endswith(f"}}{name}"))
    return str(next(found, element.get(name, "")))


def add(parent: Element, path: str, text: str = "", like: Element | None = None) -> Element:
    """Append new elements, one inside another, in the namespace of `like` or else of `parent`."""
    space = str((parent if like is None else like).tag).rpartition("}")[0]
    for name in path.split("/"):
        parent = etree.SubElement(parent, f"{space}}}{name}" if space else name)
    parent.text = text
    return parent


def paragraphs_of(root: Element) -> list[str]:
    """The plain text of each paragraph."""
    texts = ("".join(piece.text or "" for piece in find(each, "t")) for each in find(root, "p"))
    return [text for text in texts if text.strip()]
