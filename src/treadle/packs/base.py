"""What every pack is: a ready-made application whose parts can be taken out and reused."""

from abc import ABC, abstractmethod
from typing import Any


class BaseLlamaPack(ABC):
    """The base of a pack. A subclass writes `get_modules` and `run`."""

    @abstractmethod
    def get_modules(self) -> dict[str, Any]:
        """The pack's parts by name, such as its model, index and agents."""

    @abstractmethod
    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Do the pack's job, and block until it is done."""
