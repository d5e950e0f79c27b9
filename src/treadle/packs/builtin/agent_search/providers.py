"""Each search service has its own requests, replies and limits, which are described here."""

import html
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Json = dict[str, Any]


class Result(NamedTuple):
    url: str
    title: str
    snippet: str


class Page(NamedTuple):
    """One reply. `failures` are the service's own sources that didn't answer it."""

    results: list[Result]
    has_more: bool
    failures: str = ""


@dataclass(frozen=True)
class Provider:
    """`ask` gives the fields of a request from the query, the results wanted and the page, from 0.

    `advice` says what to do about a status that asking again won't change.
    """

    name: str
    method: str
    path: str
    ask: Callable[[str, int, int], Json]
    read: Callable[[Json], Page]
    most_results: int
    address: str = ""
    key_variable: str = ""
    key_header: tuple[str, str] = ("Authorization", "Bearer ")
    most_characters: int = 400
    most_words: int = 400
    advice: Mapping[int, str] = field(default_factory=dict)


def _results(items: list[Json], snippet: str, clean: Callable[[str], str] = str) -> list[Result]:
    def text(item: Json, key: str) -> str:
        return str(item.get(key) or "").encode(errors="replace").decode().strip()

    return [Result(text(i, "url"), clean(text(i, "title")), clean(text(i, snippet))) for i in items]


def _ask_searxng(query: str, count: int, page: int) -> Json:
    # A word that starts with one of these is a command: "!!g" redirects to another site.
    return {
        "q": re.sub(r"(?<!\S)[!:<]+(?=\S)|(?<!\S)!", "", query),
        "format": "json",
        "pageno": page + 1,
    }


def _read_searxng(reply: Json) -> Page:
    failures = ", ".join(f"{name}: {why}" for name, why in reply.get("unresponsive_engines", ()))
    return Page(_results(reply["results"], "content"), True, failures)


def _ask_tavily(query: str, count: int, page: int) -> Json:
    return {"query": query, "max_results": count}


def _read_tavily(reply: Json) -> Page:
    return Page(_results(reply["results"], "content"), False)


def _ask_brave(query: str, count: int, page: int) -> Json:
    return {"q": query, "count": min(count, 20), "offset": page, "text_decorations": "false"}


def _read_brave(reply: Json) -> Page:
    """With no results, there is no `web`. Of the three services, only this one's text is HTML."""
    items = (reply.get("web") or {}).get("results", [])
    results = _results(items, "description", lambda t: html.unescape(re.sub("</?strong>", "", t)))
    return Page(results, bool(reply["query"].get("more_results_available")))


_NO_QUOTA = "The plan's quota is used up. Raise it, or wait until it is renewed."

PROVIDERS = {
    "searxng": Provider(
        "SearXNG",
        "GET",
        "/search",
        _ask_searxng,
        _read_searxng,
        most_results=200,
        most_characters=2000,
        advice={
            403: "JSON replies are off by default: add json to search.formats in its settings.yml.",
            429: "Its limiter turns programs away: set server.limiter to false in settings.yml.",
        },
    ),
    "tavily": Provider(
        "Tavily",
        "POST",
        "/search",
        _ask_tavily,
        _read_tavily,
        most_results=20,
        address="https://api.tavily.com",
        key_variable="TAVILY_API_KEY",
        advice={432: _NO_QUOTA, 433: _NO_QUOTA},
    ),
    "brave": Provider(
        "Brave Search",
        "GET",
        "/res/v1/web/search",
        _ask_brave,
        _read_brave,
        most_results=200,
        address="https://api.search.brave.com",
        key_variable="BRAVE_API_KEY",
        key_header=("X-Subscription-Token", ""),
        most_words=50,
        advice={402: _NO_QUOTA},
    ),
}
