"""Times SQL queries over a CSV file, and checks each result against Python's decimals.

    uv run python benchmarks/tables.py [ROWS ...]

The file is made-up orders. Only its start is indexed for search, which is not what is timed.
The queries read all of it.
"""

import random
import resource
import sys
import tempfile
import time
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

from treadle import SummaryIndex, Tables
from treadle.retrieval.readers.sheets import separated

REGIONS = ["North", "South", "East", "West"]
PRODUCTS = [
    "Rope",
    "Tent",
    "Lamp",
    "Stove",
    "Map",
    "Compass",
    "Boots",
    "Flask",
    "Knife",
    "Rucksack",
]


def write_orders(path: Path, count: int) -> dict[str, object]:
    """Write the file, and give the right result of each query."""
    draw = random.Random(0)
    total = revenue = largest = Decimal()
    late = 0
    with path.open("w") as file:
        file.write("Order,Date,Customer,Region,Product,Quantity,Price\n")
        for number in range(count):
            day = date(2022, 1, 1) + timedelta(draw.randrange(1000))
            region, quantity = draw.choice(REGIONS), draw.randrange(1, 20)
            price = Decimal(draw.randrange(1, 500_000)).scaleb(-2)
            file.write(
                f"{number + 1},{day},Customer {draw.randrange(5000)},{region},"
                f'{draw.choice(PRODUCTS)},{quantity},"${price:,}"\n'
            )
            total += price
            revenue += price * quantity if region == "North" else 0
            largest = max(largest, price)
            late += day.year == 2024 and quantity > 10
    return {
        "SELECT SUM(price) FROM orders": total,
        "SELECT SUM(price * quantity) FROM orders WHERE region = 'north'": revenue,
        "SELECT COUNT(*) FROM orders WHERE date >= '2024-01-01' AND quantity > 10": late,
        "SELECT MAX(price) FROM orders GROUP BY customer ORDER BY 1 DESC LIMIT 1": largest,
    }


def measure(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        expected = write_orders(Path(folder, "orders.csv"), count)
        index, read = SummaryIndex([]), separated.read_csv
        with patch.object(separated, "read_csv", lambda text: read(text[:5000])):
            index.sync(folder)
        tables = Tables(index)
        started = time.perf_counter()
        tables.describe(question="What did Customer 17 spend in the north?")
        print(f"{count:,} rows\n{time.perf_counter() - started:6.2f} s  load and describe")
        for sql, right in expected.items():
            started = time.perf_counter()
            verdict = "exact" if tables.query(sql).rows == [(right,)] else "WRONG"
            print(f"{time.perf_counter() - started:6.2f} s  {verdict}  {sql}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{peak / (1e6 if sys.platform == 'darwin' else 1e3):6.0f} MB at the peak")


if __name__ == "__main__":
    for rows in sys.argv[1:] or (100_000, 1_000_000):
        measure(int(rows))
