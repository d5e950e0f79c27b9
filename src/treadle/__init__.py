"""Durable agent workflows over your own documents.

The names in `__init__.pyi` are the public surface, with `treadle.retry` and `treadle.testing`. Each
loads on first use, so a program pays only for the layers that it touches.
"""

import re
from importlib import import_module

_STUB = __loader__.get_data(f"{__path__[0]}/__init__.pyi").decode()
_HOMES = {name: home for home, name in re.findall(r"from (\S+) import [(\s]*(\w+)", _STUB)}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted(_HOMES)
