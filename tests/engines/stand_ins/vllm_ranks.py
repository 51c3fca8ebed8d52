"""What vLLM lacks on a CPU for data and expert parallelism: two collectives, and experts that are held elsewhere."""

import torch
import torch.distributed as dist


def register():
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    def apply(experts, *, topk_ids, expert_map, original=CPUUnquantizedExperts.apply, **others):
        local = topk_ids if expert_map is None else expert_map[topk_ids]
        return original(experts, topk_ids=local, expert_map=None, **others)

    CPUUnquantizedExperts.apply = apply
    CpuCommunicator.all_gatherv = gather_rows
    CpuCommunicator.reduce_scatterv = sum_own_rows


def gather_rows(ranks, tensors, dim=0, sizes=None):
    if isinstance(tensors, list):
        return [gather_rows(ranks, tensor) for tensor in tensors]
    parts = [None] * ranks.world_size
    dist.all_gather_object(parts, tensors.clone(), ranks.cpu_group)
    return torch.cat(parts)


def sum_own_rows(ranks, tensor, dim=0, sizes=None):
    total = tensor.float()
    dist.all_reduce(total, group=ranks.cpu_group)
    return total.split(sizes or len(total) // ranks.world_size)[ranks.rank_in_group].to(tensor.dtype)
