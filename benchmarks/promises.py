"""The long mode of the tests of lost updates and of misplaced outcomes.

    uv run python -m benchmarks.promises [PROGRAMS]

It stops at the first program that breaks a promise, and names its seed.
"""

import asyncio
import sys

from tests.workflow import lost_updates, own_outcomes


async def main(count: int) -> None:
    kept = sum([await lost_updates.check(seed) for seed in range(count)])
    print(f"state: {count:,} programs; {kept:,} kept every update, and the rest raised")
    finished = sum([await own_outcomes.check(seed) for seed in range(count // 20)])
    print(f"replay: {count // 20:,} programs; {finished:,} of their interrupted runs finished")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 20_000))
