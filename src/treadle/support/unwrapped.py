"""Telling LlamaIndex's objects from treadle's, without importing LlamaIndex."""

from treadle.support.errors import InputError


def llama_index_bases(value: object) -> list[str]:
    """The names of LlamaIndex's classes that `value` is an instance of, nearest first."""
    classes = type(value).__mro__
    return [cls.__name__ for cls in classes if cls.__module__.startswith("llama_index.")]


def refuse_unwrapped(given: object) -> None:
    """Refuse a LlamaIndex object, or a list that holds one, where a treadle part is wanted."""
    for value in given if isinstance(given, list | tuple) else (given,):
        if llama_index_bases(value):
            raise InputError(  # without its repr, which may show a key
                f"This {type(value).__name__} is a LlamaIndex object. To use it in treadle, wrap "
                "it: treadle.from_llama_index(...)."
            )
