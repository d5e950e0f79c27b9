"""Reading the weights in safetensors files with numpy, a tensor at a time."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_NOT_WEIGHTS = ("__metadata__", ".inv_freq", ".position_ids")


@dataclass(frozen=True)
class Tensor:
    """Where a tensor is stored."""

    name: str
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        """Its values, as float32."""
        count = math.prod(self.shape)
        values = np.fromfile(self.file, _STORED_AS[self.dtype], count, offset=self.offset)
        if self.dtype == "BF16":  # which numpy lacks: it is the upper half of a float32
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(self.shape)


def tensors_in(folder: Path) -> Iterator[Tensor]:
    """The weights of the model in a folder, in one file or several."""
    for file in sorted(folder.glob("model*.safetensors")):
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(min(length, file.stat().st_size)))
        for name, entry in header.items():
            if not name.endswith(_NOT_WEIGHTS):
                offset = 8 + length + entry["data_offsets"][0]
                yield Tensor(name, file, offset, entry["dtype"], tuple(entry["shape"]))
