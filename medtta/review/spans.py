"""A mask as the page holds it: for each row, the columns at which it starts and ends, in turn."""

from itertools import batched, pairwise

import numpy as np

from medtta.errors import MedttaError

Spans = list[list[int]]


def as_spans(mask: np.ndarray) -> Spans:
    rows, columns = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
    ends, flat = np.searchsorted(rows, np.arange(len(mask) + 1)).tolist(), columns.tolist()
    return [flat[start:end] for start, end in pairwise(ends)]


def from_spans(spans: Spans, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape, bool)
    if len(spans) != shape[0] or any(len(it) % 2 or not all(0 <= end <= shape[1] for end in it) for it in spans):
        raise MedttaError("the correction doesn't fit this radiograph; reload the page")
    for row, ends in zip(mask, spans, strict=True):
        for start, end in batched(ends, 2, strict=True):
            row[start:end] = True
    return mask
