"""A real ComfyUI on loopback, and prompts for it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener
from uuid import uuid4

import safetensors.torch

from support.c_header import ROOT

CHECKOUT = os.environ.get("COMFYUI_DIR")
PYTHON = os.environ.get("COMFYUI_PYTHON", sys.executable)
NODE_PACK = Path(os.environ.get("COMFYUI_NODE_PACK", ROOT / "comfyui"))
FLAGS = "--listen 127.0.0.1 --disable-api-nodes --disable-auto-launch"


class PromptFailed(Exception):
    pass


class Node:
    """A node, and as an input its first output. `node[1]` is its second."""

    def __init__(self, kind, /, **inputs):
        self.kind, self.inputs = kind, inputs

    def __getitem__(self, output):
        return self, output

    def add_to(self, graph):
        """Equal nodes get one id, so that ComfyUI reuses a loader's model from prompt to prompt."""
        inputs = {}
        for name, value in self.inputs.items():
            value = value[0] if isinstance(value, Node) else value
            inputs[name] = [value[0].add_to(graph), value[1]] if isinstance(value, tuple) else value
        entry = {"class_type": self.kind, "inputs": inputs}
        key = next((key for key, other in graph.items() if other == entry), str(len(graph)))
        graph[key] = entry
        return key


@dataclass
class Server:
    port: int
    base: Path
    pid: int

    @property
    def log(self):
        return (self.base / "log").read_text(errors="replace")

    def request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{self.port}{path}", data, timeout=60) as reply:
            return reply.read()

    def run(self, node):
        """What an output node reports."""
        return self.outputs(node).get(node.add_to({}))

    def shown(self, node, given=None):
        """The text that the page shows under `node`, when the output node `given` it runs."""
        graph = {}
        (given or node).add_to(graph)
        return self.outputs(given or node)[node.add_to(graph)]["text"][0]

    def outputs(self, node):
        graph = {}
        node.add_to(graph)
        try:
            prompt = json.loads(self.request("/prompt", {"prompt": graph}))["prompt_id"]
        except HTTPError as error:
            raise PromptFailed(error.read().decode()) from None
        deadline = time.monotonic() + 300
        while not (history := json.loads(self.request(f"/history/{prompt}")).get(prompt)):
            assert time.monotonic() < deadline, self.log
            time.sleep(0.03)
        for event, facts in history["status"]["messages"]:
            if event == "execution_error":
                raise PromptFailed("".join([*facts["traceback"], facts["exception_message"]]))
        return history["outputs"]

    def latent(self, node):
        (saved,) = self.run(Node("SaveLatent", samples=node, filename_prefix=uuid4().hex))["latents"]
        return safetensors.torch.load(self.request("/view?" + urlencode(saved)))["latent_tensor"]

    def save(self, kind, **inputs):
        prefix = uuid4().hex
        self.run(Node(kind, filename_prefix=prefix, **inputs))
        (path,) = (self.base / "output").glob(f"{prefix}*")
        return path


@contextmanager
def serving(base, models, nodes, flags, page=False):
    """`nodes` is a file of custom nodes, to load beside the node pack. Without `page` there is only the API."""
    shutil.copytree(NODE_PACK, base / "custom_nodes/bitfold")
    shutil.copy(nodes, base / "custom_nodes")
    (base / "web").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [PYTHON, "main.py", *FLAGS.split(), *flags, "--port", str(port), "--base-directory", base]
    command += ["--models-directory", models, "--database-url", "sqlite:///:memory:"]
    command += [] if page else ["--front-end-root", base / "web"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with (base / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=CHECKOUT, env=environment, stdout=log, stderr=log)
    try:
        server, deadline = Server(port, base, process.pid), time.monotonic() + 300
        while "To see the GUI" not in server.log:
            assert process.poll() is None and time.monotonic() < deadline, server.log
            time.sleep(0.2)
        yield server
    finally:
        process.kill()
        process.wait()
