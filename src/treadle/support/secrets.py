"""Keeping keys out of the errors that reach a journal, a log, a stream or a model."""

import re
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

SECRET = re.compile(
    r"api_?key|^_*key$|secret|passw(or)?d|credential|^_*token$|(access|auth|bearer|refresh|session)"
    r"_?token|^_*auth(orization)?$",
    re.IGNORECASE,
)
"""Found in the name of an attribute that holds a key."""

HELD = "_treadle_secrets"
"""The attribute of an exception that has the values to keep out of its text."""

_SHORTEST = 6  # characters; a shorter value is no key, and would be found inside ordinary words
_URL = re.compile(r"""(?:://|(?<!\S)/)[^\s'"<>]+""")
_IN_URL = re.compile(r"(^://[^/:@]*:)[^/]*(?=@)|([?&][^=&?]*=)[^&#[][^&#]*")
_SETTING = re.compile(r"""(?<![?&])\b(password=)('[^']*'|[^\s'"]+)""", re.IGNORECASE)


def hold_back(error: BaseException, values: Iterable[object]) -> None:
    """Have `scrubbed` take these values out of what is said of this error."""
    texts = [value for value in values if isinstance(value, str) and len(value) >= _SHORTEST]
    if texts:
        vars(error).setdefault(HELD, []).extend(texts)


def scrubbed(text: str, error: BaseException | None = None) -> str:
    """The text without passwords, a URL's query values, or what was held back for `error`."""
    for value in vars(error).get(HELD, ()) if error else ():
        for spelling in (value, quote(value), quote_plus(value)):
            text = text.replace(spelling, "***")
    text = _URL.sub(lambda url: _IN_URL.sub(r"\1\2***", url[0]), text)
    return _SETTING.sub(r"\1***", text)
