"""Checks that `treadle search` finds known phrases in real files, on the right page.

    uv run python benchmarks/documents.py [DATA]

DATA holds `documents/` and `documents.jsonl`, which has a line for each file: `file`, `expect`
("text", or "no-text" for a scan) and `phrases`, each a `text` and maybe a `page`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def treadle(*arguments):
    command = [sys.executable, "-c", "from treadle.cli import main; main()", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def rank(folder, file, phrase):
    """Where the first hit that holds the phrase, in its file and on its page, stands."""
    for number, hit in enumerate(treadle("search", folder, phrase["text"]), 1):
        in_place = (hit["file"], hit["page"]) == (file, phrase.get("page"))
        if in_place and phrase["text"] in " ".join(hit["text"].split()):
            return number
    return None


def check(data):
    folder = data / "documents"
    lines = (data / "documents.jsonl").read_text(encoding="utf-8").splitlines()
    started = time.perf_counter()
    report = treadle("index", folder)
    print(f"Indexed {report['added']} files in {time.perf_counter() - started:.1f} s")
    reasons = {skipped["file"]: skipped["reason"] for skipped in report["skipped"]}
    ranks, named = [], []
    for entry in map(json.loads, lines):
        file = entry["file"]
        if entry["expect"] not in ("text", "no-text"):
            named.append(file in reasons)
            print(f"{'skipped' if named[-1] else 'NOT NAMED':9} {file}: {reasons.get(file)}")
            continue
        for phrase in entry["phrases"]:
            ranks.append(rank(folder, file, phrase))
            print(f"{f'hit {ranks[-1]}' if ranks[-1] else 'MISSED':9} {file}: {phrase['text']}")
    print(
        f"{sum(map(bool, ranks))} of {len(ranks)} phrases found, {ranks.count(1)} as the first "
        f"hit; {sum(named)} of {len(named)} unreadable files named"
    )
    return all(ranks) and all(named)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as home:
        os.environ["TREADLE_HOME"] = home
        sys.exit(0 if check(data) else 1)
