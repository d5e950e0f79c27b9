"""How `Context.to_dict` turns the values that it holds into text."""

import pickle
from base64 import b64decode, b64encode
from io import BytesIO
from math import inf
from typing import Any, Protocol

from treadle.journal import codec
from treadle.journal.classes import find_class
from treadle.support.errors import ContextSerdeError

PICKLED = "pickle:"


class Serializer(Protocol):
    def serialize(self, value: Any) -> str: ...
    def deserialize(self, value: str) -> Any: ...


class JsonSerializer:
    """JSON that keeps types. Reading it back never imports or runs anything that it names."""

    def serialize(self, value: Any) -> str:
        """The text for a value; `ContextSerdeError` if JSON can't hold it."""
        return codec.dumps(value, limit=inf)

    def deserialize(self, value: str) -> Any:
        """The value in a text that `serialize` gave. Its classes must be loaded."""
        if value.startswith(PICKLED):
            raise ContextSerdeError(
                "This data holds a pickle. If you trust it, read it with PickleSerializer()."
            )
        return codec.loads(value)


class _Unpickler(pickle.Unpickler):
    """Finds treadle's own classes by name, as the codec does, so that they are free to move."""

    def find_class(self, module: str, name: str) -> Any:
        ours = find_class(f"treadle:{name}", {}) if module.startswith("treadle.") else None
        return ours or super().find_class(module, name)


class PickleSerializer(JsonSerializer):
    """JSON where it will do, and pickle elsewhere. A pickle can run code: read only your own."""

    def serialize(self, value: Any) -> str:
        """The text for a value; `ContextSerdeError` if it can't be pickled either."""
        try:
            return super().serialize(value)
        except ContextSerdeError:
            try:
                return PICKLED + b64encode(pickle.dumps(value)).decode()
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise ContextSerdeError(f"The value can't be pickled: {error}.") from error

    def deserialize(self, value: str) -> Any:
        """The value in a text that `serialize` gave."""
        if value.startswith(PICKLED):
            return _Unpickler(BytesIO(b64decode(value.removeprefix(PICKLED)))).load()
        return super().deserialize(value)
