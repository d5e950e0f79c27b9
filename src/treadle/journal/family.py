"""A stored run's relatives: the runs that started it, and those that it started."""

from collections.abc import Iterator

from treadle.journal.protocol import FINAL, Journal, RunInfo


def ancestors(journal: Journal, run: RunInfo) -> Iterator[RunInfo]:
    """The run's parent, that run's parent, and so on."""
    while run.parent:
        run = journal.info(run.parent)
        yield run


def descendants(journal: Journal, run_id: str, *, unfinished: bool = False) -> list[RunInfo]:
    """Parents come first. `unfinished` leaves out each final run, with all below it."""
    found: list[RunInfo] = []
    parents = [run_id]
    for parent in parents:
        for child in reversed(journal.list(parent=parent)):
            if not (unfinished and child.status in FINAL):
                found.append(child)
                parents.append(child.run_id)
    return found


def family(journal: Journal, run_id: str) -> list[RunInfo]:
    """A run and its descendants."""
    return [journal.info(run_id), *descendants(journal, run_id)]
