"""`python -m tests.postgres_samples` writes the Postgres samples that the present formats lack."""

import asyncio
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from treadle import MockEmbedding, VectorStoreIndex
from treadle.journal import protocol
from treadle.retrieval.stores.postgres import store

from .services import Postgres, sql

TESTS = Path(__file__).parent


def dump(url):
    """The database as a plain script, without comments or what only this Postgres knows."""
    words = ["pg_dump", "--inserts", "--no-owner", "--no-privileges", "--no-comments", url]
    script = subprocess.check_output(words, text=True)
    return re.sub(r"^(--.*|\\.*|SET (?!check_).*|)\n", "", script, flags=re.M)


def make_journal(url):
    sys.path.append(str(TESTS / "workflow/samples"))
    import sample  # under the name that the tests give it

    asyncio.run(sample.run_until_asked(url))
    sql(url, "DELETE FROM treadle_journal.leases")  # it names this machine
    return dump(url)


def make_index(url):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "coast.md").write_text("The lighthouse is red.")
        Path(folder, "hive.md").write_text("Bees keep the hive warm.")
        VectorStoreIndex.open(url, MockEmbedding(8)).sync(folder)
    return dump(url).replace(folder, "/notes")


if __name__ == "__main__":
    with Postgres() as server:
        for path, make in [
            (TESTS / f"workflow/samples/journal-{protocol.FORMAT}.sql", make_journal),
            (TESTS / f"retrieval/samples/format-{store.FORMAT}.sql", make_index),
        ]:
            if not path.exists():
                path.write_text(make(server.new_database()), "utf-8")
