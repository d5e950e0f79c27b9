"""A verdict is what the guard decided, read from its model's reply."""

import re
from collections.abc import Mapping
from typing import Self

from pydantic import BaseModel
from pydantic_core import to_json

_UNSAFE = re.compile(r"unsafe\b", re.IGNORECASE)
_CODE = re.compile(r"\b[A-Z]{0,3}\d{1,3}\b")


class Verdict(BaseModel, frozen=True):
    """Whether a message is `safe`. If not, `categories` maps the codes that it broke to names.

    A message that could not be checked is not safe, and `problem` says why. `str()` is Llama
    Guard's reply: "safe", or "unsafe" and a line of codes, which is "unchecked" after a problem.
    """

    safe: bool = False
    categories: dict[str, str] = {}
    problem: str | None = None

    @classmethod
    def read(cls, reply: str, names: Mapping[str, str]) -> Self:
        """Only a bare "safe" passes. The reply's words aren't kept: they may repeat the message."""
        reply = reply.strip()
        if reply.lower().removesuffix(".") == "safe":
            return cls(safe=True)
        if not _UNSAFE.match(reply):
            return cls(problem="The guard model's reply is neither 'safe' nor 'unsafe'.")
        codes = _CODE.findall(reply[len("unsafe") :].strip().partition("\n")[0].upper())
        # Version 1 writes the letter O or a zero, as do taxonomies.
        known = {re.sub("^0", "O", code): code for code in names}
        codes = [known.get(re.sub("^0", "O", code), code) for code in codes]
        return cls(categories={code: names.get(code, code) for code in codes})

    def __str__(self) -> str:
        codes = "unchecked" if self.problem else ",".join(self.categories) or "unspecified"
        return "safe" if self.safe else f"unsafe\n{codes}"


class Moderation(BaseModel, frozen=True):
    """The verdicts on one exchange. `output` is None if the input was blocked."""

    input: Verdict
    output: Verdict | None = None

    @property
    def verdict(self) -> Verdict:
        """The one that decided."""
        return self.output or self.input

    @property
    def blocked(self) -> bool:
        """Whether the user got the refusal in place of an answer."""
        return not self.verdict.safe


def written_out(value: object) -> str:
    """All of a value, whatever its `str()` leaves out."""
    return to_json(value, fallback=str, bytes_mode="base64").decode()
