"""Cutting text into spans of at most so many tokens, at the largest natural boundary that fits."""

from collections.abc import Callable, Iterator

LONGEST_TOKEN = 50  # characters
_CHUNKS_A_WINDOW = 10

Span = tuple[int, int]


class Cutter:
    """Cuts stretches of a text into spans of at most `size` tokens, in linear time."""

    def __init__(self, count: Callable[[str], int], size: int, overlap: int) -> None:
        from semantic_text_splitter import TextSplitter

        self.size, self.reach = size, (size + 1) * LONGEST_TOKEN  # no chunk is this long
        self._tokens = count
        self._splitter = TextSplitter.from_callback(self.count, size, overlap)

    def count(self, text: str) -> int:
        """The text's tokens, or for one that is plainly too long, some number over `size`."""
        return self._tokens(text) if len(text) < self.reach else len(text)

    def prose(self, text: str, start: int, end: int) -> Iterator[Span]:
        """The library scans all that is left for each chunk, so it is shown a window at a time."""
        window, covered = 32 * self.size, start
        while start < end:
            stop = min(start + window, end)
            chunks = self._splitter.chunk_indices(text[start:stop])
            spans = [(start + offset, start + offset + len(chunk)) for offset, chunk in chunks]
            resume = stop
            if spans and stop < end:  # the window's edge may have cut the last chunk short
                if spans[-1][0] > start:
                    resume = spans.pop()[0]
                elif window < self.reach:
                    window *= 2
                    continue
            if spans:
                window = min(_CHUNKS_A_WINDOW * (resume - start) // len(spans), 4 * self.reach)
            for span in spans:
                if span[1] > covered:  # or it only repeats an overlap
                    covered = span[1]
                    yield span
            start = resume
