"""`bitfold serve`: hands the process over to vLLM or SGLang."""

import os
import sys
from enum import Enum
from typing import Annotated

import typer

from bitfold.cli import serve_transformers
from bitfold.cli.handover import hand_over
from bitfold.cli.options import Layout
from bitfold.errors import ArgumentError

CONTEXT_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}

LOOPBACK = "127.0.0.1"
# Flags that bring in other machines, each with the values at which it does not.
_SEVERAL_MACHINES = {
    "nnodes": ("1",),
    "distributed-executor-backend": ("mp", "uni"),
    "data-parallel-backend": ("mp",),
    "disaggregation-mode": ("null",),
    **dict.fromkeys(("data-parallel-address", "dist-init-addr", "nccl-init-addr", "use-ray", "config"), ()),
    **dict.fromkeys(("kv-transfer-config", "ec-transfer-config"), ()),
}
_SHORT = {"q": "quantization", "n": "nnodes", "dpa": "data-parallel-address", "dpb": "data-parallel-backend"}


class EngineName(str, Enum):
    vllm = "vllm"
    sglang = "sglang"
    transformers = "transformers"


class KvCache(str, Enum):
    auto = "auto"
    packed = "packed"
    bf16 = "bf16"


def command(
    ctx: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hub id or a folder: bf16, packed or quantized.", metavar="MODEL")],
    engine: Annotated[EngineName | None, typer.Option(help="By default the one installed, vLLM first.")] = None,
    layout: Annotated[Layout | None, typer.Option(help="How the weights are held. By default auto.")] = None,
    kv_cache: Annotated[
        KvCache | None, typer.Option(help="By default auto: packed wherever that is no slower.")
    ] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Give the bf16 model's own outputs, more slowly.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Check every weight as it loads.")] = False,
    skip: Annotated[list[str] | None, typer.Option(help="A layer to leave in bf16.", metavar="NAME")] = None,
) -> None:
    """Serve an OpenAI-compatible API through vLLM or SGLang, or without them through transformers.

    Flags not listed here go to the engine. It listens on 127.0.0.1 unless you pass --host.
    """
    from bitfold.checkpoint.addresses import hub_name
    from bitfold.config import METHOD
    from bitfold.integrations.serving.settings import read_config, read_kv_cache

    model, revision = hub_name(model)
    _check_model(model)
    flags = _flags(ctx.args)
    if (other := flags.get("quantization", METHOD)) != METHOD:
        raise ArgumentError(f"--quantization {other} would replace Bitfold. Leave it out, or start the engine itself.")
    chosen = _choose(engine)

    environment = dict(os.environ)
    asked = {
        "BITFOLD_LAYOUT": layout and layout.value,
        "BITFOLD_KV_CACHE": kv_cache and kv_cache.value,
        "BITFOLD_EXACT": exact and "1",
        "BITFOLD_VERIFY": verify and "1",
        "BITFOLD_SKIP": ",".join(skip or ()),
    }
    environment.update({name: value for name, value in asked.items() if value})
    read_config(environment)
    if read_kv_cache(environment) == "packed" and chosen is not EngineName.vllm:
        raise ArgumentError(f"Only vLLM has a packed KV cache. Leave --kv-cache out, and {chosen.value} keeps its own.")
    if chosen is EngineName.transformers:
        host = [] if "host" in flags else ["--host", LOOPBACK]
        return serve_transformers.serve(os.path.expanduser(model), revision, [*host, *ctx.args], flags, environment)
    if not _spans_machines(flags):  # or else the workers' own ports would face the network
        environment.setdefault(f"{chosen.name.upper()}_HOST_IP", LOOPBACK)

    ours = {"host": LOOPBACK, "quantization": METHOD} | ({"revision": revision} if revision else {})
    defaults = [word for name, value in ours.items() if name not in flags for word in (f"--{name}", value)]
    # -P keeps a folder named vllm in the working directory from being imported.
    start = (
        ["vllm.entrypoints.cli.main", "serve"]
        if chosen is EngineName.vllm
        else ["sglang.launch_server", "--model-path"]
    )
    arguments = [*start, os.path.expanduser(model), *defaults, *ctx.args]
    hand_over([sys.executable, "-P", "-m", *arguments], environment)


def _check_model(model: str) -> None:
    """An engine would take a minute to say any of this."""
    from bitfold.checkpoint import resolve

    if model.startswith("-"):
        raise ArgumentError(f"Name the model before the engine's flags: bitfold serve MODEL {model} ...")
    path = os.path.expanduser(model)
    if os.path.isfile(path):
        raise ArgumentError(f"{model} is a file, and engines need a config and a tokenizer too. Give its folder.")
    if os.path.isdir(path) or model.startswith(("/", ".", "~")):
        resolve(model).require_bf16()


def _flags(arguments: list[str]) -> dict[str, str]:
    """Each flag's name, with the word that follows it."""
    flags = {}
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if word.startswith("-"):
            name, equals, value = word.lstrip("-").partition("=")
            name = name.partition(".")[0].replace("_", "-")  # vLLM takes a config's fields as --flag.field
            flags[_SHORT.get(name, name)] = value if equals else following
    return flags


def _spans_machines(flags: dict[str, str]) -> bool:
    """Both engines take the start of a flag for the whole."""
    return any(
        name and whole.startswith(name) and value not in local
        for name, value in flags.items()
        for whole, local in _SEVERAL_MACHINES.items()
    )


def _choose(asked: EngineName | None) -> EngineName:
    from bitfold.integrations import sglang, vllm

    engines = {EngineName.vllm: vllm.ENGINE, EngineName.sglang: sglang.ENGINE}
    chosen = asked or next((name for name, engine in engines.items() if engine.installed()), EngineName.transformers)
    if chosen in engines:
        engines[chosen].check_installed()
    return chosen
