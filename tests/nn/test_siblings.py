"""Merged siblings give what separate layers give, and share a product only where that is known to be safe."""

import ast
import copy
import functools
import gc
import pickle
import re
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import bitfold
from bitfold.integrations.modules.transformers import PARENTS
from bitfold.nn import summarize
from support.torch_helpers import assert_accurate, attention, block, distance, native_calls, random, same_bits

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]
SHARED, APART = {"product": 4}, {"product": 3, "grouped_product": 3}


def run(module, device="cpu"):
    with native_calls() as calls:
        return module(random(2, 3, 128, device=device)), calls


@pytest.mark.parametrize("mode", MODES)
def test_listed_parents_share_a_product(device, mode):
    plain, packed = block(device), bitfold.compress(block(device))
    with mode():
        y, calls = run(packed, device)
        assert calls == SHARED and distance(y, run(plain, device)[0]) < 0.02


def test_other_parents_are_not_merged():
    module = bitfold.compress(attention())
    assert len({id(layer.weight.blob) for layer in module.children()}) == 3 and not module._forward_pre_hooks
    assert run(bitfold.compress(block(), merge=False))[1] == {"product": 7}


def doubling(function):
    @functools.wraps(function)
    def forward(self, x):
        y = function(self, x)
        self.watched[0].data.mul_(2)
        return y

    return forward


def patch_norm(parent, patch):
    watched = []
    parent.register_forward_pre_hook(lambda _, a, k: watched.insert(0, k["hidden_states"]), with_kwargs=True)
    parent.q_norm.watched, parent.k_norm.watched = watched, [torch.zeros(1)]
    parent.q_norm.forward = doubling(type(parent.q_norm).forward).__get__(parent.q_norm)


def before_k(change):
    return lambda parent, patch: parent.k_proj.register_forward_pre_hook(lambda k, args: [change(k, args[0]), None][1])


def cross(self, hidden_states, **_):
    q = self.q_proj(hidden_states)
    hidden_states.data.mul_(2)
    return self.o_proj(q + torch.cat([self.k_proj(hidden_states), self.v_proj(hidden_states)], -1)), None


CHANGES = {
    "input written": before_k(lambda layer, x: x.data.mul_(2)),
    "input's data swapped": before_k(lambda layer, x: setattr(x, "data", x * 2)),
    "bias written": before_k(lambda layer, x: layer.bias.data.add_(3)),
    "weight written": before_k(lambda layer, x: layer.weight.data.mul_(2)),
    "weights tied": lambda parent, patch: setattr(parent.v_proj, "weight", parent.k_proj.weight),
    "layers swapped": lambda parent, patch: parent._modules.update(k_proj=parent.v_proj, v_proj=parent.k_proj),
    "bias removed": lambda parent, patch: setattr(parent.v_proj, "bias", None),
    "norm patched": patch_norm,
    "parent patched": lambda parent, patch: setattr(parent, "forward", cross.__get__(parent)),
    "class patched": lambda parent, patch: patch(type(parent), "forward", functools.wraps(parent.forward)(cross)),
    "subclass": lambda parent, patch: setattr(parent, "__class__", type("Mine", (type(parent),), {"forward": cross})),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_each_multiplies_its_own_rows(device, mode, change, monkeypatch):
    plain, packed = block(device), bitfold.compress(block(device))
    for module in (plain, packed):
        CHANGES[change](module.attention, monkeypatch.setattr)
    with mode():
        y, calls = run(packed, device)
        calls.subtract(unpack=change == "weight written")
        assert +calls == APART and distance(y, run(plain, device)[0]) < 0.02


@pytest.mark.parametrize(("owner", "name"), [(nn.Linear, "forward"), (nn.functional, "linear")])
def test_a_patch_of_torchs_linear_is_run(monkeypatch, owner, name):
    packed, original = bitfold.compress(block()), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: original(*args) * 2)
    assert distance(run(packed)[0], run(block())[0]) < 0.02


def test_a_users_function_mode_or_tensor_class_is_run():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            y = func(*args, **kwargs or {})
            return 2 * y if func is nn.functional.linear else y

    class Doubled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            y = super().__torch_function__(func, types, args, kwargs)
            return 2 * y if func is nn.functional.linear else y

    plain, packed, x = block(), bitfold.compress(block()), random(3, 128).as_subclass(Doubled)
    assert distance(packed.mlp(x), plain.mlp(x)) < 0.02
    with Doubling():
        assert distance(run(packed)[0], run(plain)[0]) < 0.02
    with torch.device("cpu"):  # a mode of torch's own
        assert run(packed)[1] == SHARED


@pytest.mark.filterwarnings("ignore:.*nested")
@torch.no_grad()
def test_nested_and_sparse_inputs():
    plain, packed, x = block().mlp.up_proj, bitfold.compress(block()).mlp.up_proj, random(3, 128)
    for layout in (torch.strided, torch.jagged):
        assert (
            distance(torch.cat(packed(torch.nested.nested_tensor([x[:1], x[1:]], layout=layout)).unbind()), plain(x))
            < 0.01
        )
    assert distance(packed(x.to_sparse()), plain(x.to_sparse())) < 0.01


@pytest.mark.parametrize("tokens", [0, 3, 100])
def test_a_sibling_alone(device, tokens):
    parent, x = bitfold.compress(block(device)).attention, random(tokens, 128, device=device).requires_grad_()
    for layer in (parent.q_proj, parent.k_proj, parent.v_proj):
        with native_calls() as calls:
            y = layer(x)
        assert_accurate(y, x, layer.weight.unpack(), layer.bias)
        assert not calls["product"] and y.is_contiguous()
        grad = random(*y.shape, device=device, seed=2)
        found = torch.autograd.grad(checkpoint(layer, x, use_reentrant=False).mul_(1), (x, layer.bias), grad)
        torch.testing.assert_close(found, (grad @ layer.weight.unpack(), grad.sum(0)))


@pytest.mark.parametrize("recomputed", [False, True])
def test_gradients(device, recomputed):
    found = []
    for module in (block(device), bitfold.compress(block(device))):
        x = random(2, 3, 128, device=device).requires_grad_()
        (checkpoint(module, x, use_reentrant=False) if recomputed else module(x)).square().sum().backward()
        found.append((x.grad, module.attention.v_proj.bias.grad))
    assert max(map(distance, *found)) < 0.03


def test_ctrl_c_between_siblings_leaves_nothing(monkeypatch):
    parent, x = bitfold.compress(block()).mlp, random(3, 128)

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(nn.functional, "silu", interrupt)
        parent(x)
    x.data.mul_(2)
    assert_accurate(parent.up_proj(x), x, parent.up_proj.weight.unpack())


@pytest.mark.parametrize("copier", [torch.clone, copy.deepcopy])
def test_a_siblings_copy_owns_its_bytes(device, copier):
    parent = bitfold.compress(block(device)).attention
    key, value = copier(parent.k_proj.weight), copier(parent.v_proj.weight)
    assert same_bits(key, parent.k_proj.weight) and same_bits(value, parent.v_proj.weight)
    assert key.blob is not value.blob and key.nbytes == len(key.blob) < 0.3 * len(parent.k_proj.weight.blob)


def test_state_dict_and_writes(device):
    plain, packed = block(device), bitfold.compress(block(device))
    assert list(packed.state_dict()) == list(plain.state_dict())
    assert all(same_bits(value, plain.state_dict()[name]) for name, value in packed.state_dict().items())
    with torch.no_grad():
        plain.attention.v_proj.weight.mul_(3), plain.attention.v_proj.bias.add_(1)
    packed.load_state_dict(plain.state_dict())
    y, calls = run(packed, device)
    assert calls == SHARED and distance(y, run(plain, device)[0]) < 0.02


@pytest.mark.parametrize("changed", [lambda w: w * 2, lambda w: w.clone().mul_(2)], ids=["plain", "packed"])
def test_assigning_one_siblings_data_keeps_one_pack(device, changed):
    module = bitfold.compress(block(device))
    key = module.attention.k_proj.weight
    before, old, values = run(module, device)[0], key.data, key.unpack()
    key.data = changed(old)
    assert same_bits(key, values * 2) and same_bits(old, values) and key.blob is module.attention.q_proj.weight.blob
    key.data = old
    y, calls = run(module, device)
    assert calls == SHARED and same_bits(y, before)


def test_assigning_another_weights_data_ties_them(device):
    module = bitfold.compress(block(device)).attention.requires_grad_(False)
    key, value = module.k_proj.weight, module.v_proj.weight
    expected = value.unpack() * 2
    key.data = value.data
    value.mul_(2)
    assert same_bits(key, expected) and key.data_ptr() == value.data_ptr()


def swap_data(module, device):
    resting = [parameter.data.to("cpu", copy=True) for parameter in module.parameters()]
    if device == "cuda":
        resting = [value.pin_memory() for value in resting]
        assert all(value.is_pinned() for value in resting)
    for parameter, value in zip(module.parameters(), resting, strict=True):
        parameter.data = value
    for parameter in module.parameters():
        parameter.data = parameter.data.to(device, non_blocking=True)
    return module


def place(module, device):
    from accelerate import dispatch_model

    return dispatch_model(module, {"": 0 if device == "cuda" else device}, force_hooks=True)


@pytest.mark.parametrize(
    "move",
    [
        lambda module, device: module.to("cpu").to(device),
        lambda module, device: copy.deepcopy(module),
        lambda module, device: pickle.loads(pickle.dumps(module)),
        lambda module, device: bitfold.compress(module),
        swap_data,
        place,
    ],
)
def test_moves_keep_it_packed_and_merged(device, move):
    module = bitfold.compress(block(device))
    expected, size = run(module, device)[0].detach(), summarize(module).held_bytes
    module = move(module, device)
    y, calls = run(module, device)
    assert calls == SHARED and same_bits(y, expected) and summarize(module).held_bytes == size
    assert isinstance(module.attention.q_proj.weight, nn.Parameter)


def test_memory_is_freed_without_the_collector():
    module = block()
    gc.disable()
    try:
        source = weakref.ref(module.attention.q_proj.weight)
        run(bitfold.compress(module))
        blob = weakref.ref(module.attention.q_proj.weight.blob)
        del module
        assert source() is None and blob() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_each_listed_parent_gives_its_input_untouched_to_each_sibling_once():
    """Reads the installed transformers' source, so that a release which changes a listed class is noticed."""
    seen = set()
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        text = path.read_text()
        for name in set(re.findall(r"(?m)^class (\w+)\(", text)) & PARENTS.keys():
            source = re.search(rf"(?ms)^class {name}\(.*?(?=^[@cd]|\Z)", text)[0]
            (forward,) = (node for node in ast.parse(source).body[0].body if getattr(node, "name", "") == "forward")
            x, waiting = forward.args.args[1].arg, {*PARENTS[name]}
            for statement in forward.body[bool(ast.get_docstring(forward)) :]:
                line = ast.unparse(statement)
                for layer in PARENTS[name]:
                    if f"self.{layer}(" in line:
                        assert not isinstance(statement, ast.If) and line.count(f"self.{layer}({x})") == 1, name
                        waiting.remove(layer)
                        line = line.replace(f"self.{layer}({x})", "")
                assert not waiting or not re.search(rf"\b{x}\b(?!\.shape|\.size\()", line), name
            assert not waiting, name
            seen.add(name)
    assert len(seen) > 0.9 * len(PARENTS)
