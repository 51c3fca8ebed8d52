"""The C planner's choices, and ways to override them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache

from torch import Tensor

from bitfold._core import abi, graph_guard, native
from bitfold._core.routes import thresholds, tuning
from bitfold.errors import ArgumentError

_ROUTES = {"auto": abi.ROUTE_AUTO, "mma": abi.ROUTE_MMA, "wgmma": abi.ROUTE_WGMMA, "unpack": abi.ROUTE_UNPACK}

# The fields of bitfold_options.
_forced: ContextVar[tuple[int, ...]] = ContextVar("forced", default=(0, 0, 0, 0, 0, 0))


@contextmanager
def forced(
    route: str = "auto",
    block_tokens: int = 0,
    block_rows: int = 0,
    teams: int = 0,
    blocks: int = 0,
    overlap: bool = True,
    multicast: bool | None = None,
) -> Iterator[None]:
    """Overrides the planner for this thread's GPU products. For benchmarks and tests."""
    flags = (0 if overlap else abi.NO_OVERLAP) | {None: 0, True: abi.MULTICAST, False: abi.NO_MULTICAST}[multicast]
    token = _forced.set((route_number(route), flags, block_tokens, block_rows, teams, blocks))
    try:
        yield
    finally:
        _forced.reset(token)


def route_number(name: str) -> int:
    if name not in _ROUTES:
        raise ArgumentError(f"There is no route {name!r}. Set BITFOLD_ROUTE to one of {', '.join(_ROUTES)}.")
    return _ROUTES[name]


@cache
def _asked() -> int:
    """Read once, since `os.environ` would take a twentieth of every product's host time."""
    return route_number(os.environ.get("BITFOLD_ROUTE") or "auto")


def _steering(fields: tuple[int, ...]) -> abi.Options:
    """What is forced comes before `BITFOLD_ROUTE`."""
    return abi.Options(fields[0] or _asked(), *fields[1:])


@cache
def _saved(device: int) -> tuning.Tuning | None:
    return tuning.in_use(tuning.identity(abi.get_device_info(device)))


def tuned(matrix: abi.Matrix, tokens: int, options: abi.Options) -> abi.Options:
    """`options`, steered to the route that `bitfold tune` found faster on the matrix's GPU, if they leave it open."""
    is_open = options.route == abi.ROUTE_AUTO and options.flags & abi.ALLOW_UNPACK
    is_timed = tokens > thresholds.MOST_UNTUNED_TOKENS and matrix.rows * matrix.cols >= thresholds.FEWEST_TUNED_WEIGHTS
    if not (is_open and is_timed) or matrix.layout == abi.LAYOUT_PLAIN:
        return options
    if not (saved := _saved(matrix.device)):
        return options
    info = abi.get_device_info(matrix.device)
    # Ordinary weights were timed. The planner knows how much slower unusual ones decode.
    ordinary = abi.Matrix(None, 0, matrix.rows, matrix.cols, matrix.device, matrix.layout, 0, matrix.max_side)
    this, usual = (abi.predict_product(info, each, tokens, tuning.fused_route(info))[0] for each in (matrix, ordinary))
    unpacks = saved.unpacks(abi.LAYOUT_NAMES[matrix.layout], tokens, this / usual)
    steered = abi.Options.from_buffer_copy(options)
    if unpacks:
        steered.route = abi.ROUTE_UNPACK
    elif unpacks is not None:
        steered.flags &= ~abi.ALLOW_UNPACK
    return steered


@lru_cache(maxsize=64)
def _options(on_host: bool, layout: int, fields: tuple[int, ...]) -> abi.Options:
    options = _steering(fields) if not on_host and layout != abi.LAYOUT_PLAIN else abi.Options(0, fields[1])
    options.flags |= 0 if on_host else abi.ALLOW_UNPACK
    return options


# A busy engine seldom repeats a number of tokens, so a miss must be cheap too.
@lru_cache(maxsize=8192)
def _plan(
    header: tuple[int, ...], size: int, device: int, tokens: int, fields: tuple[int, ...], epilogue: int
) -> tuple[abi.Plan, abi.Options]:
    rows, cols, layout, flags, max_side = header
    matrix = abi.Matrix(None, size, rows, cols, device, layout, flags, max_side)
    options = tuned(matrix, tokens, _options(device == abi.HOST, layout, fields))
    chosen = (
        abi.plan_epilogue(matrix, tokens, epilogue, options) if epilogue else abi.plan_product(matrix, tokens, options)
    )
    return chosen, options


def plan(blob: Tensor, header: Sequence[int], tokens: int, epilogue: int = 0) -> tuple[abi.Plan, abi.Options]:
    """How a product would run now. The results are shared: do not change them.

    With an epilogue, there is no route where a kernel of its own serves better.
    """
    return _plan(tuple(header), blob.numel(), blob.get_device(), tokens, _forced.get(), epilogue)


@lru_cache(maxsize=4096)
def _call(
    address: int, size: int, device: int, header: tuple[int, ...], tokens: int, fields: tuple[int, ...]
) -> tuple[abi.Matrix, abi.Options, int, int]:
    chosen, options = _plan(header, size, device, tokens, fields, 0)
    return native.matrix_at(address, size, device, *header), options, chosen.slice_rows, chosen.workspace_bytes


def call(blob: Tensor, header: Sequence[int], tokens: int) -> tuple[abi.Matrix, abi.Options, int, int]:
    """`native.matrix` and `plan` in one look-up: the pack, the options, any rows to unpack at once, and workspace."""
    if graph_guard.count:
        graph_guard.note(blob.data_ptr())
    return _call(blob.data_ptr(), blob.numel(), blob.get_device(), tuple(header), tokens, _forced.get())


def grouped_options() -> abi.Options:
    """Grouped products have no route that unpacks."""
    options = _steering(_forced.get())
    if options.route == abi.ROUTE_UNPACK:
        options.route = abi.ROUTE_AUTO
    return options
