"""Products among an engine's own kernels, which also use programmatic dependent launch."""

import pytest
import torch

import bitfold
from bitfold._core.routes import planning
from support.kernels import is_hopper, packed, random

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.gpu


@triton.jit
def write_late(flag):
    tl.extra.cuda.gdc_launch_dependents()
    now = tl.extra.cuda.globaltimer()
    end = now + 50_000_000
    while now < end:
        now = tl.extra.cuda.globaltimer()
    tl.store(flag, 1)


@triton.jit
def read_early(flag, seen):
    tl.store(seen, tl.load(flag, volatile=True))
    tl.extra.cuda.gdc_wait()


def is_seen_after(between):
    for _ in range(2):  # the first time loads the kernels, which waits for the GPU
        flag, seen = (torch.zeros(1, dtype=torch.int32, device="cuda") for _ in range(2))
        write_late[(1,)](flag)
        between()
        read_early[(1,)](flag, seen, launch_pdl=True)
    return bool(seen)


@pytest.mark.parametrize(("route", "tokens"), [("wgmma", 1), ("wgmma", 200), ("mma", 1), ("mma", 256)])
def test_a_kernel_overlapped_with_a_product_may_read_what_was_written_before_it(route, tokens):
    if not is_hopper():
        pytest.skip("needs Hopper")
    pack, x = bitfold.pack(packed("normal", 256, 512, "fast")[0]), random(tokens, 512)
    assert not is_seen_after(lambda: None)
    with planning.forced(route, 256 if tokens > 128 else 0):
        assert is_seen_after(lambda: bitfold.linear(x, pack))
