"""Measures, inside an engine's workers, what Bitfold's own log line cannot vouch for."""

import fcntl
import functools
import gc
import json
import os
import sys
import threading
import time
from pathlib import Path

import torch

_DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


@functools.cache  # vLLM may load its plugins twice
def watch_vllm():
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    _watch(BaseModelLoader)
    if os.environ.get("PROBE_UNDISTURBED"):
        _undisturbed()


def _undisturbed():
    """vLLM stops if the GPU's free memory grows while it measures it. So no other server may end in that time."""
    from vllm.v1.worker.gpu_worker import Worker

    turn = os.open(os.environ["PROBE_LOCK"], os.O_WRONLY | os.O_CREAT)

    def first(original, operation):
        def call(*args, **kwargs):
            fcntl.flock(turn, operation)
            return original(*args, **kwargs)

        return call

    Worker.init_device = first(Worker.init_device, fcntl.LOCK_EX)
    Worker.initialize_from_config = first(Worker.initialize_from_config, fcntl.LOCK_UN)


@functools.cache
def watch_sglang():
    from sglang.srt.model_loader.loader import DefaultModelLoader

    _watch(DefaultModelLoader)


def _watch(loader):
    """Reports each model that is loaded: the target, and then any draft."""
    original, reports = loader.load_model, []

    @functools.wraps(original)
    def load(*args, **kwargs):
        before = _tensor_bytes()
        model = original(*args, **kwargs)
        stem = Path(os.environ["PROBE_FOLDER"], str(os.getpid()))
        report = {
            "bytes": _tensor_bytes() - before,
            "class": type(model).__name__,
            "packed": [name for name, weight in model.named_parameters() if type(weight).__name__ == "PackedTensor"],
            "bitfold_loaded": "bitfold._core.abi" in sys.modules,
        }
        Path(f"{stem}.{len(reports)}.load").write_text(json.dumps(report))
        if report["bitfold_loaded"] and not any(earlier["bitfold_loaded"] for earlier in reports):
            _log_native_calls(f"{stem}.calls")
        if os.environ.get("PROBE_PAGES") and not reports:
            _shadow_pages(f"{stem}.calls")
        if os.environ.get("PROBE_MEMORY") and not reports:
            threading.Thread(target=_note_memory, args=[stem], daemon=True).start()
        reports.append(report)
        return model

    loader.load_model = load


def _shadow_pages(path):
    """Keeps every key and value in bf16 too. After each write, all that a pool holds must read back the same."""
    from bitfold.runtime.kv_pool import PAGE, Pool

    original, shadows, log = Pool.write, {}, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def write(pool, slots, keys, values):
        original(pool, slots, keys, values)
        pages, spill, _ = pool._held
        if pages.data_ptr() not in shadows:  # Layers of different groups share pages.
            count = PAGE * len(pages)
            shadows[pages.data_ptr()] = keys.new_zeros(2, count, *keys.shape[1:]), slots.new_zeros(count, dtype=bool)
        shadow, written = shadows[pages.data_ptr()]
        real = (slots >= PAGE).nonzero()[:, 0]  # The first page is vLLM's waste bin.
        shadow[:, slots[real]], written[slots[real]] = torch.stack([keys[real], values[real]]), True
        held = written.nonzero()[:, 0]
        read = keys.new_empty(2, len(held), *keys.shape[1:])
        pool.gather(held, *read)
        same = torch.equal(read.view(torch.int16), shadow[:, held].view(torch.int16))
        wrapped = int(spill.used) > len(spill.words)
        os.write(log, f"{'pages_same' if same else 'pages_differ'} {'spill_wrapped' * wrapped}\n".encode())

    Pool.write = write


def _note_memory(stem):
    while True:
        held = {"reserved": torch.cuda.memory_reserved(), "allocated": torch.cuda.memory_allocated()}
        stem.write_text(json.dumps(held))
        stem.replace(f"{stem}.memory")
        time.sleep(0.1)


def _reserve():
    return getattr(sys.modules.get("bitfold.integrations.serving.workspace"), "_held", [])


def _tensor_bytes():
    """Of every live tensor in the process, so a hidden bf16 copy counts too."""
    gc.collect()
    storages = {}
    for tensor in gc.get_objects():
        kind = type(tensor)
        if (
            issubclass(kind, torch.Tensor)
            and not kind.__module__.startswith("bitfold")
            and tensor.device.type == _DEVICE
        ):
            storage = tensor.untyped_storage()
            storages[storage.data_ptr()] = storage.nbytes()
    return sum(storages.values()) - sum(tensor.nbytes for tensor in _reserve())


def _log_native_calls(path):
    from bitfold._core import abi

    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def logged(name, function):
        def call(*args, **kwargs):
            os.write(log, f"{name} {'while_reserving' if _reserve() else ''}\n".encode())
            return function(*args, **kwargs)

        return call

    products = "product", "grouped_product", "lookup", "unpack", "sum_norm", "silu_gate", "gated_product"
    for name in (*products, "kv_attend_batch", "rotate_at"):
        setattr(abi, name, logged(name, getattr(abi, name)))
    abi.mix_experts = logged("grouped_product", abi.mix_experts)  # both of a layer's, in one call
