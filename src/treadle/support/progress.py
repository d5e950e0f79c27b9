"""The progress bar. Import it where it is drawn, because tqdm is slow to load."""

import threading
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

if TYPE_CHECKING:
    _Base = tqdm[Any]
else:
    _Base = tqdm


class Bar(_Base):
    """A tqdm bar with a thread lock. tqdm's own lock fixes multiprocessing's start method and, on
    macOS or Python 3.14, starts a process that warns of a leak when the program is stopped."""


Bar.set_lock(threading.RLock())
