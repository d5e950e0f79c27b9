"""Gives the characters that the Symbol and Wingdings fonts show in place of the stored ones."""

_SYMBOL = dict(
    zip(
        [*range(0x20, 0x7F), *range(0xA0, 0xE6), 0xF1, 0xF2],
        " !∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾"
        "αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼"
        "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊〈®©™∑〉∫",
        strict=True,
    )
)
_WINGDINGS = dict(
    zip(
        b"JL\x6c\x6e\x6f\x71\x76\xa7\xa8\xd8\xdf\xe0\xe8\xfb\xfc\xfd\xfe",
        "☺☹●■☐☐❖▪☐➢←→➔✗✓☒☑",
        strict=True,
    )
)
_FONTS = {
    "symbol": _SYMBOL,
    "wingdings": _WINGDINGS,
    "wingdings 2": dict(zip(b"OPQRST\xa3", "✗✓☒☑☒☒☐", strict=True)),
}
_PRIVATE = 0xF000  # such a font's characters are also stored from here on
_UNKNOWN_FONT = {
    _PRIVATE + code: shown
    for code, shown in (
        _SYMBOL | {c: _WINGDINGS[c] for c in b"\xa7\xa8\xd8\xfb\xfc\xfd\xfe"}
    ).items()
}


def is_symbolic(font: str) -> bool:
    """Whether `font` shows other characters than those stored."""
    return font.lower() in _FONTS


def in_font(text: str, font: str = "") -> str:
    """`text` as `font` shows it. With no font known, only the codes that need one are changed."""
    if not is_symbolic(font):
        return text.translate(_UNKNOWN_FONT)
    shown = _FONTS[font.lower()]
    codes = (ord(each) - _PRIVATE * (ord(each) >> 8 == _PRIVATE >> 8) for each in text)
    return "".join(shown.get(code, chr(code) if code > 255 or code < 33 else "•") for code in codes)
