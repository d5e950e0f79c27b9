"""Finding runs by a tag, a part of their id, or a value in their input.

Each of these is a *term*. A search first notes the terms of the runs that are new since the last.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, Unpack

from treadle.journal.listing import lowered
from treadle.journal.protocol import Filters, Journal, RunInfo, UnknownRunError
from treadle.runs.history import input_of
from treadle.support.errors import InputError

MAX_TAGS, MAX_TAG = 20, 100
MAX_WORDS = 300
"""How many of the different words of a run's input find it, and how many of its values."""

_BATCH = 100
_GRAM = 4  # a shorter part of an id is in so many that the newest runs soon fill a page
_MAX_TERMS = 30
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese: each character is a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def checked_tags(tags: str | Collection[str]) -> tuple[str, ...]:
    given = [tags] if isinstance(tags, str) else tags
    if (
        not isinstance(given, list | tuple | set | frozenset)
        or len(set(map(str, given))) > MAX_TAGS
    ):
        raise InputError(f'tags is a list of up to {MAX_TAGS}, such as ["vip", "region:eu"].')
    for tag in given:
        if not (isinstance(tag, str) and 0 < len(tag) <= MAX_TAG and tag.isprintable()):
            raise InputError(f"A tag is 1 to {MAX_TAG} printable characters, not {tag!r:.120}.")
    return tuple(dict.fromkeys(given))


def parsed_query(text: str) -> str | dict[str, str]:
    """What a person typed to search inputs by: `FIELD=VALUE`, or else words."""
    found = re.fullmatch(r"([\w.]+)=(.+)", text.strip())
    return {found[1]: found[2]} if found else text.strip()


def retag(journal: Journal, run_id: str, add: Collection[str], remove: Collection[str]) -> None:
    while True:
        run = journal.info(run_id)
        tags = checked_tags([tag for tag in (*run.tags, *add) if tag not in remove])
        if journal.set_tags(run, tags):
            break
    while catch_up(journal):  # else noting this run's terms would pass for having noted all
        pass
    journal.add_terms({run.number: _terms_of(journal, journal.info(run_id))})
    journal.sync().result()


def find(
    journal: Journal,
    tags: Collection[str] = (),
    input: str | Mapping[str, Any] | None = None,
    **filters: Unpack[Filters],
) -> list[RunInfo]:
    """The runs that have all the `tags`, and in their input all those words or fields' values."""
    terms = {f"tag {tag}" for tag in tags} | set(_grams(filters.get("id_part", ""))[::2][:8])
    if isinstance(input, Mapping):
        terms |= {_field(path, value) for path, value in _values(input)}
    elif input:
        if not (words := _words(input)):
            return []
        terms |= {*words[:_MAX_TERMS]}
    if not terms:
        return journal.list(**filters)
    if caller := filters.get("caller"):
        terms.add(f"caller {caller}")
    while catch_up(journal):
        pass
    found: list[RunInfo] = []
    limit, filters["terms"] = filters.get("limit"), terms
    while page := journal.list(**filters):
        found += (run for run in page if {*tags} <= {*run.tags})  # a removed tag's term stays
        if limit is None or len(found) >= limit or len(page) < limit:
            break
        filters["before"] = page[-1].number
    return found[:limit]


def catch_up(journal: Journal) -> bool:
    """Note the terms of some runs that lack them. False if that was all."""
    if runs := journal.lacking_terms(_BATCH):
        journal.add_terms({run.number: _terms_of(journal, run) for run in runs})
    return len(runs) == _BATCH


def _terms_of(journal: Journal, run: RunInfo) -> set[str]:
    terms = {*_grams(run.run_id), *(f"tag {tag}" for tag in run.tags), f"caller {run.caller}"}
    with suppress(UnknownRunError):
        values = [*islice(_values(input_of(journal, run)), MAX_WORDS)]
        terms |= {_field(path, value) for path, value in values}
        # Short values first: those are the ids and names by which a run is looked for.
        texts = sorted((str(value)[: 30 * MAX_WORDS] for _, value in values), key=len)
        terms |= {*_words(" ".join(texts)[: 30 * MAX_WORDS])[:MAX_WORDS]}
    return terms


def _grams(text: str) -> list[str]:
    text = lowered(text)
    return [f"id {text[at : at + _GRAM]}" for at in range(len(text) - _GRAM + 1)]


def _words(text: str) -> list[str]:
    return [f"word {word}" for word in dict.fromkeys(_WORD.findall(text.casefold()))]


def _field(path: str, value: object) -> str:
    return f"field {path}={str(value).casefold():.200}"


def _values(data: Any, path: str = "") -> Iterator[tuple[str, object]]:
    """Each plain value, with the dotted path of its field. A list's items share the list's."""
    if isinstance(data, Mapping):
        for name, value in data.items():
            yield from _values(value, f"{path}.{name}" if path else str(name))
    elif isinstance(data, list | tuple):
        for value in data:
            yield from _values(value, path)
    elif data is not None:
        yield path, data
