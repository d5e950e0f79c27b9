"""Reads RTF files, with their tracked changes accepted."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from treadle.retrieval.readers.office.model import whole_document
from treadle.retrieval.readers.office.symbols import in_font, is_symbolic
from treadle.retrieval.readers.parts import Part, power_mark

# A control word and its number; an escaped byte; a control symbol or a brace; or text.
_TOKEN = re.compile(r"\\([a-zA-Z]+)(-?\d+)? ?|\\'([0-9a-fA-F]{2})|\\.|[{}]|([^\\{}]+)", re.DOTALL)
_FONT = re.compile(r"\\f(\d+)(?:\\[a-z]+-?\d* ?|\{[^{}]*\}|\s)*([A-Za-z][\w ]*)[^;\\]*?[;{]")
_SYMBOL_FIELD = re.compile(
    r'\{\\field\s*\{\\\*\\fldinst[^"]{0,200}?SYMBOL (\d+) \\\\f "([\w ]+)"'
    r"[^{}]*\}+\s*\{\\fldrslt[^{}]*\}\}"
)
_MARGIN = re.compile(r"(header|footer)[lrf]?")


def read_rtf(data: bytes) -> list[Part]:
    """The body with its comments, then the headers, footers and notes."""
    text = _SYMBOL_FIELD.sub(
        lambda field: _escaped(in_font(chr(int(field[1])), field[2])), data.decode("latin-1")
    )
    return whole_document(_mended(text.lstrip()).encode("latin-1"))


@dataclass(frozen=True)
class _Format:
    """What holds for the text of a group. It is written to `out`."""

    out: list[str]
    font: str = ""
    is_hidden: bool = False
    is_deleted: bool = False
    is_raised: bool = False
    is_font_table: bool = False
    closing: str = ""


def _mended(text: str) -> str:
    """The same file, with what anydoc would miss as plain text, and without what is hidden."""
    table = text.partition("\\fonttbl")[2][:100_000]
    fonts = {number: name.strip() for number, name in reversed(_FONT.findall(table))}
    body, margins = list[str](), list[list[str]]()
    stack, was_raised = [_Format(body)], False
    for token, raw in _tokens(text):
        word, number, byte, plain = token.groups()
        now = stack[-1]
        if raw == "{":
            stack.append(replace(now, closing=""))
        elif raw == "}" and len(stack) > 1:
            raw = stack.pop().closing + raw
            if len(stack) == 1:
                once = dict.fromkeys("".join(margin) for margin in margins)
                raw = "".join(f"\\par\\pard{{{margin}" for margin in once) + raw
                margins.clear()
        elif word and _MARGIN.fullmatch(word) and now.out[-1:] == ["{"]:
            now.out.pop()
            margins.append([])
            stack[-1] = replace(now, out=margins[-1], closing="\\par")
            continue
        elif word == "annotation" and now.out[-1:] == ["\\*"]:
            now.out[-1], stack[-1] = "\\plain  [Comment: ", replace(now, closing="]")
            continue
        elif word and word != "u":
            stack[-1] = _changed(now, word, number, fonts)
        elif (word or byte or (plain or "").strip("\r\n")) and not now.is_font_table:
            if now.is_hidden or now.is_deleted:
                continue
            if plain and now.is_raised and not was_raised:
                raw = power_mark(plain.lstrip("\r\n")) + raw
            elif now.font and not word and not re.match(r"\\u-?\d", now.out[-1]):
                shown = chr(int(byte, 16)) if byte else re.sub("[\r\n]", "", plain)
                raw = _escaped(in_font(shown, now.font))
            was_raised = now.is_raised
        now.out.append(raw)
    return "".join(body)


def _changed(now: _Format, word: str, number: str | None, fonts: dict[str, str]) -> _Format:
    match word:
        case "plain":
            return _Format(now.out, closing=now.closing)
        case "f":
            font = fonts.get(number or "", "")
            return replace(now, font=font if is_symbolic(font) else "")
        case "fonttbl":
            return replace(now, is_font_table=True)
        case "v":
            return replace(now, is_hidden=number != "0")
        case "deleted":
            return replace(now, is_deleted=number != "0")
        case "super" | "up" | "sub" | "nosupersub":
            return replace(now, is_raised=word in ("super", "up") and number != "0")
    return now


def _tokens(text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Each token, and its text together with any binary data that it announces."""
    at = 0
    while token := _TOKEN.match(text, at):
        at = token.end() + (max(int(token[2] or 0), 0) if token[1] == "bin" else 0)
        yield token, text[token.start() : at]


def _escaped(text: str) -> str:
    return "{\\uc0" + "".join(f"\\u{ord(each)} " for each in text) + "}"
