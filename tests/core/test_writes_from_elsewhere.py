"""A weight's values or place, as seen through an assigned tensor, a CUDA graph, a context or another rank."""

import copy
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bitfold
from bitfold import BitfoldError, PackedTensor
from support.torch_helpers import attention, distance, same_bits


def matrix(rows=256, cols=256, seed=0, device="cpu"):
    return (torch.randn(rows, cols, generator=torch.Generator().manual_seed(seed)) * 0.02).bfloat16().to(device)


def layer(device="cpu", size=256, seed=0):
    made = nn.Linear(size, size, bias=False, dtype=torch.bfloat16, device=device)
    made.weight.data = matrix(size, size, seed, device)
    return bitfold.compress(made)


@pytest.mark.parametrize("merged", [False, True])
@torch.no_grad()
def test_an_assigned_tensor_and_the_weight_share_their_values(merged, device):
    owner = bitfold.compress(attention().to(device)).k_proj if merged else layer(device)
    base = matrix(owner.out_features + 16, owner.in_features, 1, device)
    owner.weight.data = other = base[16:]
    base.mul_(2)
    assert isinstance(owner.weight, PackedTensor) and same_bits(owner.weight, other)
    owner.weight[0].zero_()
    assert not other[0].any() and other[1].any()
    other.zero_()
    assert same_bits(copy.deepcopy(owner).weight, other)
    owner.weight.data = later = matrix(*other.shape, 2, device)
    other.fill_(1)
    assert same_bits(owner.weight, later)


def test_an_assigned_tensor_is_not_kept_and_no_write_to_it_is_lost_in_silence():
    owner, x = layer(), matrix(2)
    owner.weight.data = other = matrix(seed=1)
    memory, wanted = weakref.ref(other.untyped_storage()), owner(x)
    del other
    assert memory() is None and same_bits(owner(x), wanted)
    owner.weight.data = other = matrix(seed=2)
    other.zero_()
    del other
    with pytest.raises(BitfoldError, match="Assign it after the write"):
        owner(x)


def broadcast_from_rank_0(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model = nn.Sequential(layer(seed=rank), nn.LayerNorm(256, dtype=torch.bfloat16))
    alone = layer(seed=rank).weight.detach()
    dist._broadcast_coalesced(dist.group.WORLD, [alone], 1)  # as a weight that fills a bucket is sent
    nn.parallel.DistributedDataParallel(model)(matrix(2)).sum().backward()
    assert all(isinstance(each, PackedTensor) and same_bits(each, matrix()) for each in (alone, model[0].weight))
    dist.destroy_process_group()


@pytest.mark.slow
def test_every_rank_gets_rank_0_s_weights_packed(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(broadcast_from_rank_0, (tmp_path / "store",), nprocs=2)


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_is_not_replayed_over_a_pack_that_a_write_replaced():
    read, other, x = layer("cuda", 1024), layer("cuda", 1024), matrix(4, 1024, 1, "cuda")

    def captured():
        read(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, read(x)

    graph, y = captured()
    other.weight.mul_(2)
    graph.replay()
    assert same_bits(y, read(x))
    read.weight.mul_(2)
    with pytest.raises(BitfoldError, match="Capture the graph again"):
        graph.replay()
    graph, y = captured()
    graph.replay()
    assert same_bits(y, read(x))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 256, 2048])
def test_a_product_runs_in_the_caller_s_green_context(tokens):
    weight, ones = bitfold.pack(matrix(4096, 4096, 0, "cuda")), matrix(tokens, 4096, 1, "cuda")
    wanted, x = bitfold.linear(ones, weight), torch.zeros_like(ones)
    torch.cuda.synchronize()
    (green := torch.cuda.green_contexts.GreenContext.create(num_sms=32, device_id=0)).set_context()
    try:
        bitfold.linear(x, weight), torch.cuda.synchronize()
        torch.cuda._sleep(10**8), x.copy_(ones)
        found = bitfold.linear(x, weight)
        torch.cuda.synchronize()
    finally:
        green.pop_context()
    assert distance(found, wanted) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("trained", [False, True])
def test_data_parallel_replicas_are_packed(trained):
    model = nn.Sequential(layer("cuda").requires_grad_(trained), nn.LayerNorm(256).cuda().bfloat16())
    devices, x, seen = [0, torch.cuda.device_count() - 1], matrix(8, device="cuda"), []
    model[0].register_forward_pre_hook(lambda replica, args: seen.append(type(replica.weight)))
    results = []
    for run in (nn.DataParallel(model, devices), model):
        model.zero_grad()
        ((y := run(x)) * matrix(8, seed=1, device="cuda")).sum().backward()
        results.append([y, *(weight.grad for weight in model.parameters() if weight.requires_grad)])
    assert seen == [PackedTensor] * 3
    assert all(distance(*pair) < 0.02 for pair in zip(*results, strict=True))
