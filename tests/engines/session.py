"""Starts one server, uses it through OpenAI's client, stops it, and saves what it answered.

It runs in the engine's environment, and in a network namespace of its own where the machine allows one:
    python session.py RESULT.json {isolated|shared} STREAMS COMMAND...
"""

import asyncio
import contextlib
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import openai
import psutil

START_SECONDS = 1500
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TEXT = "The river rises in the hills, flows north past two old towns and a mill, and reaches the sea in a wide bay."


def raise_loopback():
    set_flags, up = 0x8914, 0x1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def free_port():
    with socket.socket() as handle:
        handle.bind(("127.0.0.1", 0))
        return handle.getsockname()[1]


async def wait_for_model(server, client):
    """None if the server stops first."""
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None:
        with contextlib.suppress(openai.APIError):
            return (await client.models.list()).data[0].id
        if time.monotonic() > deadline:
            raise TimeoutError("The server did not start.")
        await asyncio.sleep(1)
    return None


async def stream(client, model, number):
    chunks = await client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": f"Count up from {number}."}],
        max_tokens=8,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    answer = {"text": "", "finish": None, "tokens": None}
    async for chunk in chunks:
        for choice in chunk.choices:
            answer["text"] += choice.delta.content or ""
            answer["finish"] = choice.finish_reason or answer["finish"]
        if chunk.usage:
            answer["tokens"] = chunk.usage.completion_tokens
    return answer


async def use(server, port, streams):
    client = openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", timeout=900, max_retries=0)
    model = await wait_for_model(server, client)
    if model is None:
        return {"status": server.returncode}
    chat = await client.chat.completions.create(
        model=model, messages=QUESTION, max_tokens=16, temperature=0, logprobs=True, top_logprobs=1
    )
    scored = await client.completions.create(
        model=model, prompt=TEXT, max_tokens=1, temperature=0, echo=True, logprobs=1
    )
    sockets = psutil.Process(server.pid).net_connections("tcp")
    return {
        "status": None,
        "text": chat.choices[0].message.content,
        "tokens": [[item.token, item.logprob] for item in chat.choices[0].logprobs.content],
        "scores": scored.choices[0].logprobs.token_logprobs[1:-1],
        "streams": await asyncio.gather(*(stream(client, model, number) for number in range(streams))),
        "addresses": [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN and s.laddr.port == port],
    }


def main(result, network, streams, *command):
    if network == "isolated":
        raise_loopback()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    port = free_port()
    server = subprocess.Popen([*command, "--port", str(port)], start_new_session=True)
    try:
        Path(result).write_text(json.dumps(asyncio.run(use(server, port, int(streams)))))
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
