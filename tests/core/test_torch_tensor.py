"""The packed tensor behaves as the bf16 tensor that it holds."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F

import bitfold
from bitfold import BitfoldError, PackedTensor
from bitfold.tensor import grouped_linear
from support.torch_helpers import assert_accurate, native_calls, random, same_bits, weight


@pytest.mark.parametrize("layout", ["compact", "fast"])
def test_interface(device, layout):
    w = weight(128, 256, device=device)
    packed = bitfold.pack(w, layout)
    with native_calls() as calls:
        assert (packed.shape, packed.dtype, packed.device, packed.pack_layout) == (w.shape, w.dtype, w.device, layout)
        assert packed.nbytes == packed.blob.numel() < 0.8 * w.nbytes
        assert layout in repr(packed)
        assert packed.new_zeros(3).shape == (3,)
    assert not calls
    assert type(packed.unpack()) is torch.Tensor and same_bits(packed.unpack(), w)
    assert same_bits(packed.unpack_rows(17, 5), w[17:22])
    ids = torch.tensor([[127, 0], [5, 5]], device=device)
    assert same_bits(packed.lookup(ids), w[ids])
    assert same_bits(PackedTensor.from_blob(packed.blob.cpu(), w.shape).to(device).unpack(), w)


def test_every_bit_pattern(device):
    w = torch.arange(-32768, 32768, dtype=torch.int16, device=device).view(torch.bfloat16).view(256, 256)
    assert same_bits(bitfold.pack(w).unpack(), w)
    assert same_bits(bitfold.pack(w), w)


@pytest.mark.parametrize("shape", [(5,), (0, 8), (8, 0), (3, 1), (4, 32, 64), (64, 32, 3, 3)])
def test_any_shape(device, shape):
    w = weight(*shape, device=device)
    assert same_bits(bitfold.pack(w).unpack(), w)
    assert same_bits(bitfold.pack(w.transpose(0, -1)).unpack(), w.transpose(0, -1))


def test_tiny_matrix_is_plain():
    assert bitfold.pack(weight(4, 4)).pack_layout == "plain"


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.t(),
        lambda w: w[3],
        lambda w: w[5:70:3, 9:],
        lambda w: w.view(4, 32, -1)[2].t(),
        lambda w: w.chunk(2, 1)[1] + 1,
        lambda w: w[:4].expand(2, 4, -1),
        lambda w: w.float(),
        lambda w: w[7:].view(torch.int16)[1:],
        lambda w: torch.cat([w, w]),
        lambda w: w[torch.tensor([1, -1])],
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_views_and_other_operators(use, mode):
    w = weight(128, 128)
    packed = bitfold.pack(w)
    with mode():
        assert same_bits(use(packed), use(w))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.add_(1),
        lambda w: w.data.mul_(2),
        lambda w: w.detach()[3].zero_(),
        lambda w: w.__setitem__((slice(4, 9), 2), 7),
        lambda w: w.t().copy_(weight(128, 128, seed=5)),
        lambda w: w.view(torch.int16)[1].bitwise_xor_(1),
        lambda w: torch.neg(w, out=w),
        lambda w: w.unsafe_chunk(2)[1].zero_(),
        lambda w: torch._foreach_add_([w], 2),
        lambda w: setattr(w, "data", weight(128, 128, seed=6, device=w.device)),
    ],
)
def test_writes_persist(device, write):
    w = weight(128, 128, device=device)
    packed = bitfold.pack(w)
    copied = packed.clone()
    write(packed)
    assert same_bits(copied, w)
    write(w)
    assert isinstance(packed, PackedTensor) and same_bits(packed.unpack(), w) and not same_bits(copied, w)


def test_reshaping_in_place_is_refused():
    with pytest.raises(BitfoldError, match="unpack"):
        bitfold.pack(weight(128, 128)).t_()
    packed = bitfold.pack(weight(128, 128))
    with pytest.raises(BitfoldError, match="cannot resize"), pytest.warns(UserWarning, match="resized"):
        torch.neg(weight(3, 128), out=packed)
    assert same_bits(packed, weight(128, 128))


def test_methods_that_walk_its_memory():
    w = weight(64, 64)
    packed = bitfold.pack(w)
    assert same_bits(packed.apply_(abs).map_(w, lambda a, b: a - b), w.abs() - w)
    assert packed.is_set_to(packed.data) and not packed.is_set_to(packed.t()) and not packed.is_set_to(packed.clone())


def test_its_memory_cannot_be_borrowed():
    ordinary = weight(128, 128)
    with pytest.raises(BitfoldError, match="unpack"):
        ordinary.data = bitfold.pack(ordinary)
    with pytest.raises(BitfoldError, match="unpack"):
        ordinary.set_(bitfold.pack(ordinary))


def test_copies_stay_packed(device):
    w = weight(128, 128)
    file = io.BytesIO()
    torch.save(bitfold.pack(w), file)
    file.seek(0)
    packed = torch.load(file, weights_only=True).to(device)
    for other in (packed.clone(), copy.deepcopy(packed), packed.to("cpu", copy=True)):
        assert isinstance(other, PackedTensor) and other.blob.data_ptr() != packed.blob.data_ptr()
        assert same_bits(other.unpack(), w)


def test_memory_is_freed_without_the_collector():
    gc.disable()
    try:
        packed = bitfold.pack(weight(128, 128))
        bitfold.linear(random(1, 128), packed), packed.t().unpack(), packed.clone()
        blob = weakref.ref(packed.blob)
        del packed
        assert blob() is None
    finally:
        gc.enable()


def activations(cols, device):
    wide = random(34, cols + 3, device=device)
    return [
        *(random(rows, cols, device=device) for rows in (0, 1, 17, 4096)),
        random(cols, device=device),
        random(2, 3, cols, device=device),
        random(2, 3, cols, device=device)[:, -1:],
        random(2, 3, cols, device=device).transpose(0, 1),
        random(cols, 5, device=device).t(),
        random(1, cols, device=device).expand(3, cols),
        wide[::2, 1 : cols + 1],
        wide.view(-1)[1 : 1 + 2 * cols].view(2, cols),
    ]


@pytest.mark.parametrize("layout", ["compact", "fast"])
@pytest.mark.parametrize("shape", [(96, 128), (75, 187), (33, 1)])
def test_activations_of_any_form(device, layout, shape):
    w, bias = weight(*shape, device=device), random(2 * shape[0], device=device)[::2]
    packed = bitfold.pack(w, layout)
    for x in activations(shape[1], device):
        assert_accurate(bitfold.linear(x, packed), x, w)
        assert_accurate(bitfold.linear(x, packed, bias), x, w, bias)
        assert_accurate(F.linear(x, packed), x, w)
        assert same_bits(bitfold.linear(x, packed, bias, exact=True), F.linear(x, w, bias))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torchs_own_products_read_it_packed(device, mode):
    w, x = weight(96, 128, device=device), random(2, 3, 128, device=device)
    packed = bitfold.pack(w)
    with mode(), native_calls() as calls:
        for rows in (x, x[:, -1:]):
            assert_accurate(F.linear(rows, packed), rows, w)
            assert_accurate(rows @ packed.T, rows, w)
        assert_accurate(F.linear(x, packed[48:]), x, w[48:])
    assert calls == {"product": 4, "grouped_product": 1}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    w, x, bias = weight(96, 128, device=device), random(3, 128, device=device).float(), random(96, device=device)
    with torch.autocast(device, dtype):
        y, expected = bitfold.linear(x, bitfold.pack(w), bias.float()), F.linear(x, w, bias.float())
    torch.testing.assert_close(y, expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("exact", [False, True])
def test_gradients_keep_no_unpacked_weight(device, exact):
    w = weight(96, 128, device=device)
    x, bias = random(2, 3, 128, device=device).requires_grad_(), random(96, device=device).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = bitfold.linear(x, bitfold.pack(w), bias, exact)
    assert saved and all(isinstance(t, PackedTensor) or t.dtype == torch.uint8 for t in saved)
    grad = random(*y.shape, device=device, seed=3)
    expected = torch.autograd.grad(F.linear(x, w, bias), (x, bias), grad)
    torch.testing.assert_close(torch.autograd.grad(y, (x, bias), grad), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: bitfold.pack(torch.zeros(4, 4)), "Only bf16"),
        (lambda p: bitfold.pack([1.0]), "torch tensor"),
        (lambda p: bitfold.pack(weight(4, 4), "small"), "no layout 'small'"),
        (lambda p: bitfold.pack(weight(4, 4, device="meta"), "fast"), "not on 'meta'"),
        (lambda p: bitfold.linear(random(2, 64), p), "rows of 128"),
        (lambda p: bitfold.linear(random(2, 128).float(), p), "torch.float32"),
        (lambda p: bitfold.linear(random(2, 128, device="meta"), p), "is on meta"),
        (lambda p: bitfold.linear(random(2, 128), p, random(5)), "bias"),
        (lambda p: bitfold.linear(random(2, 128), p.unpack()), "Pack it first"),
        (lambda p: p.unpack_rows(90, 7), "has 96"),
        (lambda p: p.lookup(torch.tensor([96])), "96"),
        (lambda p: PackedTensor.from_blob(p.blob, (97, 128)), "cannot have the shape"),
        (lambda p: PackedTensor.from_blob(p.blob[:-16], (96, 128)), "damaged"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(BitfoldError, match=message):
        call(bitfold.pack(weight(96, 128)))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("shape", [(248320, 5120), (129, 4096, 4096)])
def test_last_rows_of_a_huge_tensor(shape):
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB")
    w = torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, 0.02)
    packed, x = bitfold.pack(w, "compact"), random(2, shape[-1], device="cuda")
    assert same_bits(packed[-1], w[-1])
    assert same_bits(packed.lookup(torch.tensor(w.numel() // shape[-1] - 1, device="cuda")), w.flatten(0, -2)[-1])
    if w.dim() == 2:
        assert_accurate(bitfold.linear(x, packed)[:, -64:], x, w[-64:])
    else:
        assert_accurate(grouped_linear(x, packed, torch.tensor([128, 128], device="cuda")), x, w[-1])


@pytest.mark.parametrize("trainable", [False, True])
def test_exact_calls_give_torchs_bits_both_ways(device, trainable):
    w, bias = weight(96, 128, device=device), random(96, device=device).requires_grad_()
    packed = bitfold.pack(w).requires_grad_(trainable)
    w.requires_grad_(trainable)
    for x in activations(128, device):
        with torch.no_grad():
            assert same_bits(bitfold.linear(x, packed, bias, exact=True), F.linear(x, w, bias))
        x = x.detach().requires_grad_()
        found, expected = bitfold.linear(x, packed, bias, exact=True).mul_(2), F.linear(x, w, bias).mul_(2)
        grad = random(*found.shape, device=device, seed=3)
        assert same_bits(found, expected)
        assert all(map(same_bits, *(torch.autograd.grad(y, (x, bias), grad) for y in (found, expected))))


@pytest.mark.parametrize("exact", [False, True])
def test_eager_calls_skip_the_dispatcher(device, exact, monkeypatch):
    packed, x = bitfold.pack(weight(96, 128, device=device)), random(2, 3, 128, device=device)
    for owner, name in ((PackedTensor, "_over"), (bitfold._core.ops, "product"), (bitfold._core.ops, "unpack")):
        monkeypatch.setattr(owner, name, None)
    with native_calls() as calls:
        bitfold.linear(x, packed, exact=exact)
        bitfold.linear(x.requires_grad_(), packed, exact=exact).sum().backward()
    assert calls == ({"unpack": 3} if exact else {"product": 2, "unpack": 1})
