"""Reaches every kind of kernel on GPU 1 through the C API. Only for the mock driver: most addresses are made up."""

import ctypes
import itertools
import random
from contextlib import suppress

from bitfold._core import abi
from bitfold.errors import ArgumentError

GPU, STREAM = 1, 77
PACKED = (abi.LAYOUT_COMPACT, abi.LAYOUT_FAST)
A, B, C, D, E, F = (number << 36 for number in range(1, 7))
CONTEXT = abi.Context(STREAM, F, 1 << 35)


def matrix(rows, cols, layout, device=GPU):
    return abi.Matrix(A, 1 << 35, rows, cols, device, layout, 0, 0 if layout == abi.LAYOUT_PLAIN else 64)


def packs():
    draw = random.Random(0)
    weights = (ctypes.c_uint16 * 256**2)(*(0x3C00 + draw.randrange(512) for _ in range(256**2)))
    for layout in PACKED:
        workspace = ctypes.create_string_buffer(abi.pack_workspace(256, 256, GPU))
        context = abi.Context(STREAM, ctypes.addressof(workspace), len(workspace))
        out = ctypes.create_string_buffer(abi.pack_measure(ctypes.addressof(weights), 256, 256, layout, GPU, context))
        abi.pack_write(ctypes.addressof(weights), 256, 256, GPU, context, ctypes.addressof(out), len(out))
        abi.unpack(matrix(256, 256, layout), 0, 256, B, CONTEXT)
    for layout in abi.LAYOUTS.values():
        abi.lookup(matrix(256, 256, layout), B, 5, C, CONTEXT)
        abi.copy_pack(matrix(256, 256, layout), 4, B, 8, 5, C, CONTEXT)


def products():
    routes, sizes = (abi.ROUTE_MMA, abi.ROUTE_WGMMA), (8, 16, 32, 64, 96, 128, 160, 192, 224, 256)
    for layout, route, size in itertools.product(PACKED, routes, sizes):
        options = abi.Options(route, 0, size)
        with suppress(ArgumentError):  # not every route has every size
            abi.product(matrix(2048, 8192, layout), B, 8192, size, None, C, 2048, options, CONTEXT)
        for count in (4, 4096):
            with suppress(ArgumentError):
                abi.grouped_product(matrix(4096, 512, layout), 8, D, count, B, 512, 1, None, C, options, CONTEXT)
    for cols, tokens in itertools.product((256, 255), (1, 1024)):
        plain = matrix(2048, cols, abi.LAYOUT_PLAIN)
        abi.product(plain, B, cols, tokens, None, C, 2048, None, CONTEXT)
        abi.grouped_product(plain, 8, D, tokens, B, cols, 1, None, C, None, CONTEXT)
    for layout, size in itertools.product(PACKED, sizes):
        abi.gated_product(matrix(2048, 8192, layout), B, 8192, size, C, abi.Options(abi.ROUTE_WGMMA, 0, size), CONTEXT)
    for rows in (2048, 8192):
        norm, options = (D, E, 1e-5, D), abi.Options(abi.ROUTE_WGMMA)
        abi.normed_product(matrix(rows, 8192, abi.LAYOUT_FAST), B, 8192, 64, *norm, C, options, CONTEXT)
    up, down = (ctypes.pointer(matrix(rows, 512, abi.LAYOUT_FAST)) for rows in (8192, 4096))
    for tokens in (1, 64):
        abi.mix_experts(abi.Experts(up, down, 8, D, E, 2, 4), B, 512, tokens, C, None, CONTEXT)


def steps():
    for size, layout in itertools.product((64, 128, 256), (abi.LAYOUT_FAST, abi.LAYOUT_PLAIN)):
        cache = abi.KvCache(A, B, C, D, D + 4096, D + 8192, 512, 4096, 1, 512, 2, size, layout, GPU)
        states = abi.KvStates(E, 16 * 2 * size, 16 * size, size)
        abi.kv_append(cache, states, states, 16, CONTEXT)
        abi.kv_read(cache, 0, 16, E, F, CONTEXT)
        abi.kv_attend(cache, abi.Attention(E, 4 * size, None, 0, 4, 0, 1.0), E + 65536, CONTEXT)
        pool = abi.KvPool(A, C, D, None, 512, 1 << 15, 4096, 2, size, layout, GPU)
        abi.kv_write(pool, B, 16, states, states, CONTEXT)
        abi.kv_gather(pool, B, 16, E, F, CONTEXT)
        for queries in (1, 8):
            batch = abi.KvBatch(B, B + 4096, B + 8192, None, 512, 1, 512, queries)
            abi.kv_attend_batch(pool, batch, abi.Attention(E, 4 * size, None, 0, 4, 0, 1.0), E + 65536, CONTEXT)
        abi.rotate_at(A, 4096, B, 4096, 3, abi.Rotary(C, D, None, None, 9, 4, 2, size), E, F, GPU, CONTEXT)
        abi.rotate(A, 6 * size, 3, abi.Rotation(B, C, None, None, 4, 2, size), GPU, CONTEXT)
    for cols in (512, 32768):
        abi.sum_norm(A, B, C, 1e-5, 3, cols, B, D, GPU, CONTEXT)
    abi.silu_gate(A, 3, 512, B, GPU, CONTEXT)


if __name__ == "__main__":
    packs()
    products()
    steps()
