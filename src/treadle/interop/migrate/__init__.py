"""Rewrites a LlamaIndex program to run on treadle.

`files` finds and saves the files, and `notebook` makes a program of a notebook's cells. `program`
reads a program with libcst, and `rewrite` turns what it finds into edits of the original text, so
all else stays as it was, byte for byte. `names` says what becomes of each of LlamaIndex's names.
`usage` finds the keywords and attributes that treadle lacks, as `surface` reads them from its code.
"""

from importlib.util import find_spec

from treadle.support.errors import MissingExtraError

if find_spec("libcst") is None:
    raise MissingExtraError("migrate")
