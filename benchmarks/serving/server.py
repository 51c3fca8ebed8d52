"""`vllm serve` held to a smaller card's memory, in bf16 and with Bitfold. Prints one JSON object.

python benchmarks/serving/server.py MODEL

A case is sequences x prompt tokens + new tokens. Servers start side by side, but size their caches and are timed one
at a time. The GPU must have room for all of them, and nothing else may use it.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import requests
import torch
from comparison import CHECKED_PROMPT, SETTINGS, Result, compare, rate, report, variables

SHARE = 0.9
FLAGS = [
    *("--host", "127.0.0.1", "--worker-cls", "workers.GatedWorker"),
    *("--skip-tokenizer-init", "--no-enable-prefix-caching", "--disable-uvicorn-access-log"),
    *(f"--{name.replace('_', '-')}={json.dumps(value)}" for name, value in SETTINGS.items()),
]


class Server:
    def __init__(self, model: str, engine: str, share: float, at_end: ExitStack) -> None:
        self.engine, self.folder = engine, Path(at_end.enter_context(tempfile.TemporaryDirectory()))
        with socket.create_server(("127.0.0.1", 0)) as spare:
            self._port = spare.getsockname()[1]
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *FLAGS]
        command += ["--port", str(self._port), "--gpu-memory-utilization", str(share)]
        command += [] if engine == "bf16" else ["--quantization", "bitfold"]
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        environment = os.environ | variables(engine) | {"GATES": str(self.folder), "PYTHONPATH": path}
        self._process = at_end.enter_context(subprocess.Popen(command, env=environment, stdout=sys.stderr))
        at_end.callback(self._process.terminate)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            with suppress(requests.ConnectionError):
                if condition():
                    return
            if self._process.poll() is not None:
                raise SystemExit(f"The {self.engine} server stopped. Its log is above.")
            time.sleep(0.1)

    def request(self, method: str, route: str, **body: Any) -> requests.Response:
        address = f"http://127.0.0.1:{self._port}{route}"
        reply = requests.request(method, address, json=body or None, proxies={"no_proxy": "127.0.0.1"}, timeout=600)
        reply.raise_for_status()
        return reply

    def complete(self, prompt: list[int], new: int, **more: Any) -> Any:
        settings = {"max_tokens": new, "temperature": 0, "ignore_eos": True, **more}
        reply = self.request("POST", "/v1/completions", prompt=prompt, **settings).json()
        if reply["usage"]["completion_tokens"] != new:
            raise SystemExit(f"The {self.engine} server cut an answer short, so its time would mean nothing.")
        return reply["choices"][0]

    def generate(self, prompts: list[list[int]], replies: list[int]) -> None:
        with ThreadPoolExecutor(len(prompts)) as clients:
            list(clients.map(self.complete, prompts, replies))

    def measure(self, cases: list[str]) -> Result:
        (tokens,) = re.findall(r'kv_cache_size_tokens="(\d+)"', self.request("GET", "/metrics").text)
        rates = {case: rate(self.generate, case, runs=1) for case in cases}
        print(f"{self.engine}: {tokens} tokens of cache, {rates}", file=sys.stderr, flush=True)
        checked = self.complete(CHECKED_PROMPT, 1, logprobs=20, return_tokens_as_token_ids=True)
        return Result(rates, checked["logprobs"]["top_logprobs"][0], {"cache_tokens": int(tokens)})


def start(servers: list[Server]) -> None:
    """Leads them through the gates of workers.py."""
    for server in servers:
        server.wait_until((server.folder / "imported").exists)
    for server in servers:
        (server.folder / "imported").unlink()
        server.wait_until((server.folder / "measured").exists)
    for server in servers:
        (server.folder / "measured").unlink()
    for server in servers:
        server.wait_until(lambda server=server: server.request("GET", "/health").ok)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--layouts", nargs="+", default=["compact"])
    parser.add_argument("--cases", nargs="+", default=["96x1024+256"])
    parser.add_argument("--card", type=float, default=24, help="its memory in GiB")
    arguments = parser.parse_args()
    gpu = torch.cuda.get_device_properties(0)
    share, engines = SHARE * arguments.card * 2**30 / gpu.total_memory, ["bf16", *arguments.layouts]
    if share * len(engines) > SHARE:
        parser.error(f"{len(engines)} servers of {arguments.card:g} GiB do not fit in this GPU.")
    with ExitStack() as at_end:
        servers = [Server(arguments.model, engine, share, at_end) for engine in engines]
        start(servers)
        results = {server.engine: server.measure(arguments.cases) for server in servers}
        method = (
            f"vllm serve, compiled and with its CUDA graphs, sizing its own cache within {SHARE:.0%} of "
            f"{arguments.card:g} GiB. A case's requests are sent together over HTTP on loopback, and timed once."
        )
        report("vllm-server", gpu.name, method, compare(arguments.model, results))


if __name__ == "__main__":
    main()
