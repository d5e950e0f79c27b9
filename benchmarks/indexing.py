"""Times the indexing of a folder of PDFs, and checks that ten times as many cost ten times as much.

    uv run python benchmarks/indexing.py FOLDER

Copies of a file would share their vectors, so the second part leaves the embedding model out.
"""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from treadle import MockEmbedding, VectorStoreIndex


def measure(folder, copies, is_mocked):
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(copies):
            shutil.copytree(folder, Path(scratch, "files", str(number)))
        started = time.perf_counter()
        index = VectorStoreIndex.open(f"{scratch}/index", MockEmbedding(384) if is_mocked else None)
        index.sync(f"{scratch}/files")
        seconds, usage = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF)
    model = "no model" if is_mocked else "the default model"
    print(f"{copies} × with {model}: {seconds:.1f} s, {usage.ru_maxrss / 1000:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--one", nargs=2, type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one:
        measure(given.folder, *given.one)
    for one in [] if given.one else ["1 0", "1 1", "10 1"]:
        subprocess.run([sys.executable, __file__, given.folder, "--one", *one.split()], check=True)
