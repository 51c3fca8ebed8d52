"""vLLM's worker, as the benchmarks need it."""

import os
import time
from pathlib import Path
from typing import Any

from vllm.v1.worker.gpu_worker import Worker


def wait_at(gate: str) -> None:
    """The gate opens when its file is removed."""
    (file := Path(os.environ["GATES"], gate)).touch()
    while file.exists():
        time.sleep(0.05)


class BudgetedWorker(Worker):
    """Takes its weights out of `kv_cache_memory_bytes`."""

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        self.cache_config.kv_cache_memory_bytes -= self.model_runner.model_memory_usage


class GatedWorker(Worker):
    """Waits for server.py before it measures the GPU's memory and again after.

    vLLM counts as its own whatever leaves the GPU's free memory meanwhile, so other servers must stand still.
    """

    def init_device(self) -> None:
        wait_at("imported")
        super().init_device()

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        wait_at("measured")
        super().initialize_from_config(kv_cache_config)
