"""What a research run gives a person: notes to review, and the report."""

import re
from typing import Literal

from pydantic import BaseModel

from treadle import Citation, Event, InputRequiredEvent, Usage

NOT_FOUND = "No answer was found in the documents."
NOT_FOUND_ANYWHERE = "No answer was found in the documents or on the web."
DECLINED = "The notes were declined, so no answer was written."

_MARKUP = re.compile(r"[\\`*_\[\]<>&~|]|^[#+-]")
_LINK_OR_TAG = re.compile(r"(?<=\])[(:]|<|\\(?=\W)")


class ResearchCitation(Citation):
    """A span of a file's extracted text, a table that was queried (with no quote), or a web page.

    For a web page, `file` and `url` are its address, and `quote` is a span of the search result's
    snippet. Google Search gives none of a page's text, so then `quote` is empty, and `summary` is
    what the model wrote that Google says the page supports.
    """

    url: str | None = None
    title: str | None = None
    summary: str | None = None

    @property
    def source(self) -> str:
        """The file, with the page if it has one; or a web page's title and address."""
        return f"{self.title}, {self.file}" if self.title else super().source

    @property
    def excerpt(self) -> str:
        """The quote; or the summary, marked as one."""
        return f"In the model's words: {self.summary}" if self.summary else self.quote


class ReviewRequest(InputRequiredEvent):
    """Asks a person about the `notes`. Reply with `HumanResponseEvent(response=...)`.

    "yes" or an empty reply approves, "no" declines, and anything else is guidance for the writer.
    """

    prefix: str = "Write the answer from these notes? (yes, no, or guidance for the writer) "
    notes: list[ResearchCitation]


class Summarizing(Event):
    """Progress: a model is starting on excerpt `n` of `total`, which is from `source`."""

    source: str
    n: int
    total: int


class Drafting(Event):
    """Progress: the next piece of the model's answer. It is unchecked, and may be withheld."""

    delta: str


class ResearchReport(BaseModel):
    """The result of a run. Each `[n]` in `answer` is one of the `citations`.

    `omitted` has the sentences that the writer wrote but no note supports, and `working` the
    arithmetic or query behind the answer. `evidence` is all that the searches found, and `closest`
    its likeliest passages if they gave no answer. `searched_for` is a follow-up, restated.
    """

    __incidental__ = ("evidence", "closest", "working", "searched_for")

    run_id: str
    question: str
    status: Literal["answered", "not_found", "declined"]
    answer: str
    citations: list[ResearchCitation] = []
    omitted: list[str] = []
    usage: Usage
    evidence: list[ResearchCitation] = []
    closest: list[ResearchCitation] = []
    working: str | None = None
    searched_for: str = ""

    def markdown(self) -> str:
        """The report as a Markdown page, on which no document or model can put a link or a tag."""
        parts = [f"# {_literal(self.question)}", _LINK_OR_TAG.sub(_escape, self.answer)]
        if self.working:
            parts += ["## Working", *map(_literal, self.working.splitlines())]
        for heading, citations in (("Sources", self.citations), ("Closest passages", self.closest)):
            parts += [f"## {heading}"] if citations else []
            for citation in citations:
                parts.append(f"[{citation.n}] {_literal(citation.source)}")
                if excerpt := _literal(citation.excerpt):
                    parts.append(excerpt if citation.summary else f"> {excerpt}")
        return "\n\n".join(parts) + "\n"


def _literal(text: str) -> str:
    return _MARKUP.sub(_escape, " ".join(text.split()))


def _escape(found: re.Match[str]) -> str:
    return f"\\{found[0]}"
