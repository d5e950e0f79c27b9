"""A team of two agents that answers a question from documents, with checked citations.

It imports only treadle's public names, so a copy of this folder runs as it is.
"""

from .pack import ResearchPack
from .report import Drafting, ResearchCitation, ResearchReport, ReviewRequest, Summarizing

__all__ = [
    "Drafting",
    "ResearchCitation",
    "ResearchPack",
    "ResearchReport",
    "ReviewRequest",
    "Summarizing",
]
