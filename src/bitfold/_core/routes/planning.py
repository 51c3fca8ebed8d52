"""The C planner's choices, and ways to override them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from bitfold._core import abi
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


def _steering(fields: tuple[int, ...], asked: str | None) -> abi.Options:
    """What is forced comes before `BITFOLD_ROUTE`."""
    return abi.Options(fields[0] or route_number(asked or "auto"), *fields[1:])


def tuned(matrix: abi.Matrix, tokens: int, options: abi.Options) -> abi.Options:
    """`options`, steered to the route that `bitfold tune` found faster on the matrix's GPU, if they leave it open."""
    is_open = options.route == abi.ROUTE_AUTO and options.flags & abi.ALLOW_UNPACK
    is_timed = tokens > thresholds.MOST_UNTUNED_TOKENS and matrix.rows * matrix.cols >= thresholds.FEWEST_TUNED_WEIGHTS
    if not (is_open and is_timed) or matrix.layout == abi.LAYOUT_PLAIN:
        return options
    info = abi.get_device_info(matrix.device)
    if not (saved := tuning.in_use(tuning.identity(info))):
        return options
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


class _Question(NamedTuple):
    """All that a plan depends on."""

    header: tuple[int, ...]
    size: int
    device: int
    tokens: int
    fields: tuple[int, ...]
    asked: str | None

    def matrix(self) -> abi.Matrix:
        rows, cols, layout, flags, max_side = self.header
        return abi.Matrix(None, self.size, rows, cols, self.device, layout, flags, max_side)


@lru_cache(maxsize=8192)
def _plan(*facts: Any) -> tuple[abi.Plan, abi.Options]:
    question = _Question(*facts)
    matrix, on_host = question.matrix(), question.device == abi.HOST
    has_routes = not on_host and matrix.layout != abi.LAYOUT_PLAIN
    options = _steering(question.fields, question.asked) if has_routes else abi.Options(0, question.fields[1])
    options.flags |= 0 if on_host else abi.ALLOW_UNPACK
    options = tuned(matrix, question.tokens, options)
    return abi.plan_product(matrix, question.tokens, options), options


@lru_cache(maxsize=8192)
def _epilogue_plan(epilogue: int, *facts: Any) -> tuple[abi.Plan, abi.Options]:
    question, (_, options) = _Question(*facts), _plan(*facts)
    return abi.plan_epilogue(question.matrix(), question.tokens, epilogue, options), options


def _facts(blob: Tensor, header: Sequence[int], tokens: int) -> tuple[Any, ...]:
    return tuple(header), blob.numel(), blob.get_device(), tokens, _forced.get(), os.environ.get("BITFOLD_ROUTE")


def plan(blob: Tensor, header: Sequence[int], tokens: int) -> tuple[abi.Plan, abi.Options]:
    """How a product would run now. The results are shared: do not change them."""
    return _plan(*_facts(blob, header, tokens))


def epilogue_plan(blob: Tensor, header: Sequence[int], tokens: int, epilogue: int) -> tuple[abi.Plan, abi.Options]:
    """The same with an epilogue. There is no route where a kernel of its own serves better."""
    return _epilogue_plan(epilogue, *_facts(blob, header, tokens))


def grouped_options() -> abi.Options:
    """Grouped products have no route that unpacks."""
    options = _steering(_forced.get(), os.environ.get("BITFOLD_ROUTE"))
    if options.route == abi.ROUTE_UNPACK:
        options.route = abi.ROUTE_AUTO
    return options
