"""The packed weight against comfy-kitchen, used in the ways that ComfyUI uses it."""

import copy

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from bitfold.errors import ArgumentError

pytest.importorskip("comfy_kitchen")

from comfy_kitchen.tensor import QuantizedTensor

from bitfold.integrations.comfyui import fp16
from bitfold.integrations.comfyui.weight import LAYOUT, PackedWeight, linear

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(autouse=True, params=[torch.inference_mode, torch.no_grad], ids=["inference", "no_grad"])
def _mode(request):
    with request.param():
        yield


def values(seed=0):
    """The small ones lose bits in fp16."""
    weight = 0.02 * torch.randn(192, 320, generator=torch.Generator().manual_seed(seed))
    weight[0] *= 1e-4
    return weight.bfloat16()


def parameter(dtype=torch.bfloat16, device="cpu"):
    return nn.Parameter(PackedWeight.pack(values(), dtype).to(device), requires_grad=False)


def same_bits(got, expected):
    got = got.dequantize() if isinstance(got, QuantizedTensor) else got
    return got.dtype == expected.dtype and got.cpu().view(torch.uint8).equal(expected.cpu().view(torch.uint8))


def test_every_bit_pattern_comes_back_from_an_odd_address(device):
    patterns = torch.arange(-32768, 32768, dtype=torch.int16).view(torch.bfloat16).view(256, 256)
    file = bytearray(b"\0" + patterns.view(torch.uint8).numpy().tobytes())
    mapped = torch.frombuffer(file, dtype=torch.bfloat16, offset=1).view(256, 256)
    assert same_bits(PackedWeight.pack(mapped, torch.bfloat16).to(device), patterns)
    assert same_bits(QuantizedTensor.from_float(patterns.to(device), LAYOUT, scale="recalculate"), patterns)


def test_fp16_that_was_any_bf16_number_comes_back_from_an_odd_address(device):
    cast = torch.arange(-32768, 32768, dtype=torch.int16).view(torch.bfloat16).half().repeat(5).view(-1, 256)
    cast[cast.isnan()] = 0
    file = bytearray(b"\0" + cast.view(torch.uint8).numpy().tobytes())
    mapped = torch.frombuffer(file, dtype=torch.float16, offset=1).view_as(cast)
    assert same_bits(PackedWeight.pack(fp16.as_bf16(mapped), torch.float16).to(device), cast)


@pytest.mark.parametrize("place", [0, 4096, -1])
@pytest.mark.parametrize("other", [1.001, 257 * 2.0**-24, 65504, torch.nan])
def test_one_other_value_keeps_an_fp16_tensor_as_it_is(place, other):
    cast = values().half().repeat(5, 1)
    cast.view(-1)[place] = other
    assert fp16.as_bf16(cast) is None


@pytest.mark.parametrize("stored", DTYPES)
@pytest.mark.parametrize("computed", DTYPES)
def test_casts_round_as_the_stock_layers_would(stored, computed, device):
    weight = parameter(stored, device).to(computed)
    assert weight.nbytes < 0.72 * values().nbytes
    assert same_bits(weight, values().to(stored).to(computed))
    assert same_bits(weight.to(device, torch.float64), values().to(stored).to(computed).double())


def test_a_transfer_carries_the_pack(device):
    weight = parameter()
    elsewhere = torch.device(device, 0)
    names, context = weight.__tensor_flatten__()
    slot = torch.empty(1024 + weight.nbytes, dtype=torch.uint8, device=device)[1024:]
    for target in (
        torch.empty_like(weight, device=elsewhere),
        QuantizedTensor.__tensor_unflatten__({"_qdata": slot}, context, 0, 0),
    ):
        target.copy_(weight)
        assert (target.nbytes, target.device.type) == (weight.nbytes, device)
        assert same_bits(target, values())
    assert names == ["_qdata"] and slot.cpu().equal(weight._qdata)


def test_scratch_like_a_weight_is_plain():
    assert type(torch.empty_like(parameter())) is torch.Tensor
    assert same_bits(torch.empty(192, 320, dtype=torch.bfloat16).copy_(parameter()), values())


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_hook_writes_a_weight_and_restores_its_very_bytes(dtype, device):
    weight = parameter(dtype, device)
    address, patched = weight.data_ptr(), values(1).float() * 1.001
    backup = weight.to(device=weight.device, copy=True)
    weight.data.copy_(patched.to(device))
    assert same_bits(weight, patched.to(dtype))
    assert (weight.nbytes < values().nbytes) == (dtype == torch.bfloat16)
    weight.dequantize().zero_()
    assert same_bits(weight, patched.to(dtype))
    weight.data.copy_(backup)
    assert same_bits(weight, values().to(dtype))
    assert weight.data_ptr() == address  # which may be pinned


def test_writes_persist_and_spare_copies(device):
    layer = nn.Module()
    layer.weight = parameter(device=device)
    before = copy.deepcopy(layer)
    layer.weight.mul_(2)
    layer.state_dict()["weight"].neg_()
    assert same_bits(layer.weight, -2 * values())
    layer.weight.data = layer.weight.data.to("cpu").to(torch.float16)
    assert (layer.weight.device.type, layer.weight.dtype) == ("cpu", torch.float16)
    assert same_bits(layer.weight, (-2 * values()).half())
    assert isinstance(before.weight, nn.Parameter) and same_bits(before.weight, values())


WRITES = {
    "row": lambda weight: weight.__setitem__(3, 1.0),
    "block": lambda weight: weight.data.__setitem__((slice(2, 9), slice(None, None, 2)), weight[0, :160]),
    "mask": lambda weight: weight.__setitem__(weight > 0, 0.0),
    "out": lambda weight: torch.add(weight, 1, out=weight),
    "list": lambda weight: torch._foreach_mul_([weight], 3),
    "alias": lambda weight: weight[...].neg_(),
}
WRITES_TO_VIEWS = {
    "row": lambda weight: weight[3].zero_(),
    "nested": lambda weight: weight.data[:8][:, 2].__setitem__(0, 1.0),
    "data": lambda weight: weight.narrow(1, 0, 4).data.copy_(torch.ones(4)),
    "chunk": lambda weight: weight.chunk(3)[1].add_(1),
    "transposed": lambda weight: weight.T.mul_(2),
    "flat": lambda weight: torch.neg(weight.flatten(), out=weight.reshape(-1)),
    "in place": lambda weight: weight.t_(),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_any_write_to_the_weight_itself_persists(write, dtype, device):
    weight, expected = parameter(dtype, device), values().to(device, dtype)
    write(weight)
    write(expected)
    assert same_bits(weight, expected)


@pytest.mark.parametrize("write", WRITES_TO_VIEWS.values(), ids=WRITES_TO_VIEWS)
@pytest.mark.parametrize("made_for_inference", [True, False])
def test_a_write_to_a_view_is_refused(write, made_for_inference):
    with torch.inference_mode(made_for_inference and torch.is_inference_mode_enabled()):
        weight = parameter()
    with pytest.raises(ArgumentError, match="view of a weight"):
        write(weight)
    assert same_bits(weight, values())


def test_a_view_reads_the_values_and_its_copies_take_writes():
    weight = parameter()
    assert same_bits(weight.T[:5].contiguous().mul_(2), values().T[:5].contiguous() * 2)
    assert same_bits(weight[7].float().add_(1), values()[7].float() + 1)
    assert same_bits(weight.to(torch.ones(1)).add_(1), values().float() + 1)


def test_a_weight_made_outside_inference_mode_works_inside_it():
    with torch.inference_mode(False):
        weight = parameter()
    with torch.inference_mode():
        assert same_bits(weight.detach(), values())


def test_no_saver_can_take_the_pack_for_the_values(tmp_path):
    with pytest.raises(ArgumentError, match="ModelSave"):
        safetensors.torch.save_file({"weight": parameter().detach()}, tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


def test_products_are_torchs_unless_fused(device, monkeypatch):
    x, bias, weight = (
        values(1)[:40].view(2, 20, 320).to(device),
        values(2)[1, :192].to(device),
        parameter(device=device),
    )
    expected = F.linear(x, values().to(device), bias)
    assert same_bits(linear(x, weight, bias, fused=False), expected)
    assert same_bits(F.linear(x, weight, bias), expected)
    halves = x.half(), parameter(torch.float16, device), bias.half()
    assert same_bits(linear(*halves, fused=True), linear(*halves, fused=False))
    monkeypatch.delattr(QuantizedTensor, "dequantize")
    torch.testing.assert_close(linear(x, weight, bias, fused=True), expected, atol=1e-3, rtol=1e-2)
