"""Writes a cell's value with all that its number format says of it: currency, unit, scale or time.

The digits are not rounded as they are on the screen, so that sums come out as the sheet's own do.
"""

import re
from datetime import date, datetime, time, timedelta
from functools import lru_cache

_TOKEN = re.compile(
    r'"([^"]*)"|\\(.)|\[\$([^]-]*)[^]]*\]|\[[^]]*\]|[_*].|(General|[Ee][-+]|.)', re.I
)
_CURRENCY = re.compile(r"[A-Z]{0,2}[$¢-¥\u20a0-\u20c0]|\b[A-Z]{3}\b")
_SEMICOLON = re.compile(r';(?=(?:[^"]*"[^"]*")*[^"]*$)')


def shown(value: object, number_format: str = "") -> str:
    """The text for a cell's `value`."""
    match value:
        case None:
            return ""
        case bool():
            return str(value)
        case int() | float():
            return _number(value, number_format[:300])
        case timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            clock = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}".removesuffix(":00")
            return "-" * (value < timedelta()) + clock
        case datetime() if value.time() == time():
            return date.isoformat(value)
        case datetime():
            return (value + timedelta(seconds=0.5)).isoformat(" ", "seconds")
    return str(value)


def _number(value: float, number_format: str) -> str:
    before, pattern, after = _parts(number_format, value < 0)
    if re.fullmatch(r"0[-0 .()/]*0", pattern) and not re.fullmatch(r"0\.0+", pattern):
        digits = f"{abs(value):0{pattern.count('0')}.0f}"  # a code, such as a postal one
        extra = len(digits) - pattern.count("0")
        text = digits[:extra] + pattern.replace("0", "{}").format(*digits[extra:])
        if value == int(value):
            return "-" * (value < 0) + before + text + after
    scale = 100 ** after.count("%") if "%" in pattern else 1
    thousands = len(pattern.rstrip("%")) - len(pattern.rstrip("%,"))
    if thousands and after:  # or else nothing would say that it is in thousands
        value /= 1000**thousands
    digits = f"{abs(value) * scale:.15g}" if isinstance(value, float) else str(abs(value) * scale)
    return "-" * (value < 0) + before + digits + after


@lru_cache(maxsize=1000)
def _parts(number_format: str, is_negative: bool) -> tuple[str, str, str]:
    """What a format shows before a number, the pattern of its digits, and what it shows after."""
    sections = _SEMICOLON.split(number_format)
    if re.search(r"\[[<>=]", number_format):  # its unit depends on conditions
        return "", "", ""
    pieces = []
    for token in _TOKEN.finditer(sections[min(is_negative, len(sections) - 1)]):
        text = "".join(token.groups(""))
        is_digit = bool(token[4]) and (text in "0#?" or text.lower() == "general")
        pieces.append((text, is_digit, bool(token[4])))
    digits = [at for at, (_, is_digit, _) in enumerate(pieces) if is_digit]
    if not digits:
        return "", "", ""
    end = digits[-1] + 1
    while end < len(pieces) and pieces[end][0] == ",":
        end += 1
    before, pattern, after = (
        "".join(text for text, _, _ in part)
        for part in (pieces[: digits[0]], pieces[digits[0] : end], pieces[end:])
    )
    pattern += "%" * any(text == "%" and is_bare for text, _, is_bare in pieces[end:])
    before, after = before.strip("(-+. "), after.rstrip(")-. ")
    if _CURRENCY.fullmatch(after.strip()) and not before:
        before, after = after.strip(), ""
    return before + " " * (len(before) > 1 and before[-1].isalpha()), pattern, after
