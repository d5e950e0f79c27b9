"""Places on a page or a slide, and the order in which a person reads what stands in them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_OVERLAP = 0.15  # of the smaller box; frames are drawn larger than their text


class Box(NamedTuple):
    """A place on the page as it is shown, with y growing downwards."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def width(self) -> float:
        return self.right - self.left

    def holds(self, other: "Box") -> bool:
        """Whether the centre of `other` is inside this box."""
        centre = (other.left + other.right) / 2
        return self.left <= centre <= self.right and self.top <= other.middle <= self.bottom


def in_reading_order(
    items: Sequence[tuple[Box, T]],
    are_columns: Callable[[list[Box], list[Box]], bool] | None = None,
) -> list[T]:
    """The items, cut again and again at the widest gap: from top to bottom, and left to right.

    `are_columns` says whether the two sides of a gap are read one after the other.
    """
    ordered: list[T] = []
    pending = [list(items)]
    while pending:
        group = pending.pop()
        cuts = [cut for axis in (0, 1) for cut in _cuts(group, axis)]
        for _, axis, at, lined_up in sorted(
            cuts, key=lambda cut: (bool(are_columns) and cut[1], -cut[0])
        ):
            first, second = lined_up[:at], lined_up[at:]
            sides = [box for box, _ in first], [box for box, _ in second]
            is_one_line = not any(cut[1] for cut in cuts)
            if axis or is_one_line or not are_columns or are_columns(*sides):
                pending += [second, first]
                break
        else:
            ordered += [item for _, item in sorted(group, key=lambda e: (e[0].top, e[0].left))]
    return ordered


def _cuts(
    group: list[tuple[Box, T]], axis: int
) -> list[tuple[float, int, int, list[tuple[Box, T]]]]:
    """Each gap along an axis: its width, the axis, and its place among the items in that order."""
    lined_up = sorted(group, key=lambda entry: entry[0][axis])
    cuts, reach, size = [], 0.0, 0.0
    for at, (box, _) in enumerate(lined_up):
        start, end = box[axis], box[axis + 2]
        if at and start - reach >= -_OVERLAP * min(size, end - start):
            cuts.append((start - reach, axis, at, lined_up))
        if not at or end > reach:
            reach, size = end, end - start
    return cuts
