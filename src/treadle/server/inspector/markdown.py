"""A model's Markdown as a tree for the page to build: text, or `[tag, attributes, *children]`.

No HTML is read or written, and a picture is only a link, so a reply can make the page load nothing.
"""

import re
from contextlib import suppress
from functools import cache
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

MAX_TEXT = 200_000
"""Longer text is shown as it is."""


@cache
def _parser() -> MarkdownIt:
    return MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])


def rendered(text: str) -> list[Any]:
    with suppress(RecursionError):
        if len(text) <= MAX_TEXT:
            return _inside(SyntaxTreeNode(_parser().parse(text)))
    return [["pre", {}, text]]


def _inside(node: SyntaxTreeNode) -> list[Any]:
    return [part for child in node.children for part in _parts(child)]


def _parts(node: SyntaxTreeNode) -> list[Any]:
    match node.type:
        case "text":
            return [node.content]
        case "softbreak" | "hardbreak":
            return [["br", {}]]
        case "code_inline":
            return [["code", {}, node.content]]
        case "fence" | "code_block":
            return [["pre", {"tabindex": 0}, ["code", {}, node.content]]]
        case "link" | "image":
            address = str(node.attrs.get("href") or node.attrs.get("src") or "")
            label = _inside(node) or [address]
            if not re.match("https?://|mailto:", address, re.IGNORECASE):
                return label
            link = {"href": address, "title": address, "target": "_blank", "rel": "noreferrer"}
            return [["a", link, *label]]
        case "ordered_list":
            return [["ol", {"start": node.attrs.get("start")}, *_inside(node)]]
    return _inside(node) if node.hidden or not node.tag else [[node.tag, {}, *_inside(node)]]
