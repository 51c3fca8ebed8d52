"""The layouts and their sizes. Imports no torch."""

import math
from collections.abc import Callable, Sequence

from bitfold.errors import ArgumentError

LAYOUTS = ("compact", "fast")

STRIP_ROWS, STEP_COLS = 16, 32  # a pack pads its matrix to these
_MAX_SIDE, _MAX_PADDED_WEIGHTS = 1 << 31, 1 << 34

# Bits a weight that trained models take, everything counted, and bounds a little below and above any seen.
TYPICAL_BITS = {"compact": 10.75, "fast": 12.04}
LEAST_BITS = {"compact": 10.4, "fast": 12.0}
MOST_BITS = {"compact": 11.0, "fast": 12.2}


def check_layout(layout: str) -> None:
    if layout != "auto" and layout not in LAYOUTS:
        raise ArgumentError(f"There is no layout {layout!r}. Choose 'compact', 'fast' or 'auto'.")


def choose_layout(asked: str, stored: str | None = None, for_device: Callable[[], str] | None = None) -> str:
    """Settles "auto": a packed checkpoint keeps its `stored` layout, and otherwise `for_device` decides.

    Without that, as for a file or a model that one device cannot hold, it is the smallest.
    """
    check_layout(asked)
    if asked != "auto":
        return str(asked)
    return stored or (for_device() if for_device else "compact")


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """The rows and columns of a tensor's pack. A convolution's last dimension is too short to fill a tile."""
    leading = 1 if len(shape) > 2 and shape[-1] < STEP_COLS else len(shape) - 1
    return math.prod(shape[:leading]), math.prod(shape[leading:])


def padded_weights(shape: Sequence[int]) -> int:
    rows, cols = matrix_shape(shape)
    return (rows + -rows % STRIP_ROWS) * (cols + -cols % STEP_COLS)


def fits_one_pack(shape: Sequence[int]) -> bool:
    return max(matrix_shape(shape)) < _MAX_SIDE and padded_weights(shape) < _MAX_PADDED_WEIGHTS
