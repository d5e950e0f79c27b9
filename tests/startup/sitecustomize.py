"""Python runs this in each process that a test starts, since conftest.py puts it on the path."""

import atexit
import gc

atexit.register(gc.freeze)  # the last collection is a fifth of a short command's time
