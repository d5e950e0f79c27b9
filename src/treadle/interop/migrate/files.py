"""Migrates one Python file or notebook: reads it, rewrites it, and saves it if asked."""

import codecs
import difflib
import io
import sys
import tokenize
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import accumulate
from pathlib import Path

from treadle.interop.migrate import notebook
from treadle.interop.migrate.names import MENTION
from treadle.interop.migrate.program import lines_of, parse
from treadle.interop.migrate.project import is_own
from treadle.interop.migrate.rewrite import Edit, Reason, edited, rewrite
from treadle.interop.migrate.usage import Kind, misuses
from treadle.retrieval.stores.atomic import replacing
from treadle.support.errors import InputError


@dataclass(frozen=True)
class Leftover:
    """A name in a file that treadle lacks. `module` is a keyword's or an attribute's owner."""

    cell: int | None
    line: int
    module: str
    name: str
    reason: Reason | Kind


@dataclass
class Outcome:
    """What migrating a file does. Its lines are those of the file as it is left on disk."""

    diff: str = ""
    leftovers: list[Leftover] = field(default_factory=list)
    failures: list[tuple[int | None, str]] = field(default_factory=list)  # a cell, and why


def migrate_file(path: Path, write: bool) -> Outcome:
    """Migrate a file. If that fails, the outcome says why, and the file is as it was."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 10_000))  # libcst recurses for each `elif` or joined string
    try:
        return _migrate(path, write)
    except InputError as error:
        why = str(error)
    except OSError as error:
        why = f"it can't be read ({error.strerror})"
    except (SyntaxError, UnicodeError):
        why = "it is neither UTF-8 nor in an encoding that it declares"
    except RecursionError:
        why = "it is nested too deeply"
    finally:
        sys.setrecursionlimit(limit)
    return Outcome(failures=[(None, why)])


def _migrate(path: Path, write: bool) -> Outcome:
    data = path.read_bytes()
    if not (MENTION.search(data.decode("latin-1")) or b"treadle" in data):
        return Outcome()
    if path.suffix.lower() == ".ipynb":
        migrate, encoding = _notebook, "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"
    else:
        migrate, (encoding, _) = _script, tokenize.detect_encoding(io.BytesIO(data).readline)
    owns = cache(partial(is_own, path))
    text, outcome = migrate(data.decode(encoding), path, owns)
    if write and outcome.diff:
        _, after = migrate(text, path, owns)  # shows that it still parses, and gives the new lines
        outcome = replace(after, diff=outcome.diff)
        with replacing(path.resolve()) as draft:
            draft.write_bytes(text.encode(encoding))
    return outcome


def _script(text: str, path: Path, owns: Callable[[str], bool]) -> tuple[str, Outcome]:
    outcome = Outcome()
    [new] = _program([notebook.Cell(None, text, text, True, (0, len(text)))], path, owns, outcome)
    return new, outcome


def _notebook(text: str, path: Path, owns: Callable[[str], bool]) -> tuple[str, Outcome]:
    outcome, cells, edits = Outcome(), [], []
    for cell in notebook.cells(text):
        try:
            parse(cell.python)
            cells.append(cell)
        except InputError as error:
            if MENTION.search(cell.source):
                outcome.failures.append((cell.number, str(error)))
    scripts = [[cell] for cell in cells if cell.is_script]
    for program in [[cell for cell in cells if not cell.is_script], *scripts]:
        for cell, new in zip(program, _program(program, path, owns, outcome), strict=True):
            if new != cell.source:
                edits.append(Edit(*cell.span, notebook.encoded(new, text[slice(*cell.span)])))
    return edited(text, sorted(edits)), outcome


def _program(
    cells: list[notebook.Cell], path: Path, owns: Callable[[str], bool], outcome: Outcome
) -> list[str]:
    """The new sources of cells that share their names. Adds their part to `outcome`."""
    text = "".join(f"{cell.python}\n" for cell in cells)
    edits, remarks = rewrite(text, owns) if MENTION.search(text) else ([], [])
    offsets = [0, *accumulate(map(len, lines_of(text)))]
    found: list[tuple[int, str, str, Reason | Kind]]
    found = [(offsets[each.line - 1], *each[1:]) for each in misuses(text, owns)]
    found += [(at, *path.rpartition(".")[::2], why) for at, path, why in remarks]
    starts = [0, *accumulate(len(cell.source) + 1 for cell in cells)]
    sources = []
    for cell, start in zip(cells, starts, strict=False):
        end, lines = start + len(cell.source), lines_of(cell.source)
        own = [Edit(a - start, b - start, text) for a, b, text in edits if start <= a <= end]
        sources.append(edited(cell.source, own))
        label = str(path) if cell.number is None else f"{path}, cell {cell.number}"
        for line in difflib.unified_diff(lines, lines_of(sources[-1]), label, label):
            outcome.diff += line.rstrip("\r\n") + "\n"
        line_ends = list(accumulate(map(len, lines)))
        for offset, module, name, reason in sorted(found):
            if start <= offset <= end:
                number = bisect_right(line_ends, offset - start) + 1
                outcome.leftovers.append(Leftover(cell.number, number, module, name, reason))
    return sources
