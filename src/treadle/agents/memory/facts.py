"""Facts about a caller, which the journal keeps across all of their sessions."""

import os

from treadle.journal.protocol import Journal
from treadle.support.errors import InputError

MAX_FACTS, MAX_FACT = 200, 500  # for a caller; characters


def facts_of(journal: Journal, caller: str) -> dict[str, str]:
    """A caller's facts by their ids, oldest first."""
    return {id_: text.decode() for id_, text in journal.facts(caller)}


def keep(journal: Journal, caller: str, fact: str) -> str:
    """Keep a fact, unless it is kept already, and give its id."""
    text = " ".join(fact.split()).encode(errors="replace").decode()
    if not 0 < len(text) <= MAX_FACT:
        raise InputError(f"A fact has 1 to {MAX_FACT} characters, and this has {len(text):,}.")
    known = facts_of(journal, caller)
    if text in known.values():
        return next(id_ for id_ in known if known[id_] == text)
    if len(known) >= MAX_FACTS:
        raise InputError(f"{MAX_FACTS} facts are kept already. Forget one first.")
    journal.set_fact(caller, id_ := os.urandom(4).hex(), text.encode())
    journal.sync().result()
    return id_


def forget(journal: Journal, caller: str, id_: str | None = None) -> int:
    """Erase one of a caller's facts, or all of them, and say how many went."""
    ids = [each for each, _ in journal.facts(caller) if id_ in (None, each)]
    for each in ids:
        journal.set_fact(caller, each, None)
    journal.sync().result()
    return len(ids)
