"""ONNX graphs that treadle builds from a model's safetensors, and the sessions that run them."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from treadle.support.errors import ModelUnavailableError
from treadle.support.paths import model_cache

Value = str | np.ndarray
"""An operation's input: the name of another's output, a constant, or "" to leave it out."""

GRAPH = "model.onnx"
_WEIGHTS = "weights.bin"
_LARGEST_INLINE = 4096  # bytes; ONNX Runtime needs shapes and other small constants in the graph
_ALIGNMENT = 65536  # so that every system can map a weight from the file


class Graph:
    """A graph being written to a folder. Weights go to disk as they come, so few are in memory.

    `graph.op("Add", x, bias)` adds an operation and gives its output's name. ONNX Runtime's own
    operations are named as `com.microsoft.NAME`.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._names = folder, map("v{}".format, count())
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def input(self, name: str, dtype: type, shape: Sequence[int | str]) -> str:
        """Declare an input. A dimension that varies is given by a name."""
        self._inputs.append(_declared(name, dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: type = np.float32) -> None:
        """Give `value` out as `name`."""
        for node in self._nodes:
            for names in (node.input, node.output):
                if value in names:
                    names[:] = [name if each == value else each for each in names]
        self._outputs.append(_declared(name, dtype, None))

    def constant(self, values: np.ndarray) -> str:
        """Store an array, for more than one operation to use."""
        from onnx import TensorProto, helper, numpy_helper

        name = next(self._names)
        if values.nbytes <= _LARGEST_INLINE:
            self._constants.append(numpy_helper.from_array(values, name))
            return name
        with (self._folder / _WEIGHTS).open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            place = {"location": _WEIGHTS, "offset": file.tell(), "length": values.nbytes}
            file.write(np.ascontiguousarray(values).data)
        kind = helper.np_dtype_to_tensor_dtype(values.dtype)
        tensor = TensorProto(name=name, data_type=kind, dims=values.shape)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._constants.append(tensor)
        return name

    def op(self, kind: str, *inputs: Value, **attributes: Any) -> str:
        """Add an operation with one output."""
        return self.ops(1, kind, *inputs, **attributes)[0]

    def ops(self, outputs: int, kind: str, *inputs: Value, **attributes: Any) -> list[str]:
        """Add an operation with several outputs."""
        from onnx import helper

        domain, _, name = kind.rpartition(".")
        given = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        made = [next(self._names) for _ in range(outputs)]
        self._nodes.append(helper.make_node(name, given, made, domain=domain, **attributes))
        return made

    def save(self) -> None:
        """Write the graph beside its weights."""
        from onnx import helper

        graph = helper.make_graph(
            self._nodes, "treadle", self._inputs, self._outputs, self._constants
        )
        sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=sets, ir_version=10)
        (self._folder / GRAPH).write_bytes(model.SerializeToString())


def _declared(name: str, dtype: type, shape: Sequence[int | str] | None) -> Any:
    from onnx import helper

    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, shape)


def cached_as(model: str | Path, suffix: str) -> Path:
    """Where the conversion of a hub repo, or of a folder as it is now, is kept.

    `suffix` holds a version, which is raised when the conversion's output changes.
    """
    if isinstance(model, Path):
        stamps = [(str(file), file.stat().st_mtime_ns) for file in sorted(model.iterdir())]
        model = f"{model.name}-{hashlib.sha256(repr(stamps).encode()).hexdigest()[:12]}"
    return model_cache() / (re.sub(r"[^\w.-]", "--", model) + suffix)


def convert_once(source: Path, target: Path, convert: Callable[[Path], None]) -> None:
    """Have `convert` write a file or a folder, which becomes `target` only once it is whole."""
    from filelock import FileLock

    # The name is fixed, so the next holder of the lock removes what a killed one left.
    partial = target.with_suffix(".partial")
    with explained(source):
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                try:
                    _remove(partial)
                    convert(partial)
                    partial.replace(target)
                finally:
                    _remove(partial)


@contextmanager
def explained(source: Path) -> Iterator[None]:
    """Turn a failure to read or convert the model in a folder into an error with the fix."""
    try:
        yield
    except (OSError, ValueError, LookupError) as error:
        raise ModelUnavailableError(
            f"The model in {source} can't be converted ({type(error).__name__}: {error}). "
            f"Check that its files are whole, and that {model_cache()} has room."
        ) from error


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def session(file: Path, threads: int | None = None, **settings: str) -> Any:
    """An ONNX Runtime session on the CPU. `settings` are its `session.*` entries."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    limit = os.environ.get("OMP_THREAD_LIMIT", "")  # which llama.cpp obeys by itself
    options.intra_op_num_threads = threads or (int(limit) if limit.isdecimal() else 0)
    # Spinning threads would take the cores from the model that runs next.
    for name, value in {"intra_op.allow_spinning": "0", **settings}.items():
        options.add_session_config_entry(f"session.{name}", value)
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
