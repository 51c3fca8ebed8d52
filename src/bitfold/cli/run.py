"""`bitfold run`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bitfold.cli.options import Device, KvCache, Layout, LayoutOption, Revision
from bitfold.cli.output import JsonFlag, clean, err, note, print_json, size
from bitfold.errors import ArgumentError

if TYPE_CHECKING:
    from bitfold.cli.chat import Chat, Reply

_LEAVE = ("/exit", "/quit")


def _prompts(chat: "Chat") -> Iterator[str]:
    """What the user types, a line at a time."""
    typing = sys.stdin.isatty()
    if typing:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing)
        note("Type a message. /clear forgets the conversation; /exit or Ctrl-D leaves.")
    while True:
        if typing and not sys.stdout.isatty():
            print("\n> ", end="", file=sys.stderr, flush=True)
        try:
            line = input("\n> " if typing and sys.stdout.isatty() else "").strip()
        except EOFError:
            note("") if typing else None
            return
        if line in _LEAVE:
            return
        if line == "/clear":
            chat.clear()
        elif line:
            yield line


def _memory(facts: dict[str, Any]) -> str:
    saved = facts["saved_bytes"]
    return (
        f"Weights: {size(facts['packed_bytes'])} instead of {size(facts['bf16_bytes'])}, saving {size(saved)} "
        f"({saved / facts['bf16_bytes']:.1%}); {facts['layout']}{', exact' * facts['exact']}, on {facts['device']}."
    )


def _speed(reply: "Reply") -> str:
    text = f"Speed: {reply.new_tokens} tokens in {reply.seconds:.2f} s, {reply.tokens_per_second:.1f} tokens a second"
    text += f" after the first, which took {reply.first_token_seconds:.2f} s." if reply.new_tokens > 1 else "."
    if reply.kv_cache_bytes is not None:
        text += f" Packed KV cache: {size(reply.kv_cache_bytes)}."
    return text + {"length": " Cut short by --max-new-tokens.", "context": " The context is full."}.get(reply.stop, "")


def _show(text: str) -> None:
    print(clean(text) if sys.stdout.isatty() else text, end="", flush=True)


def command(
    model: Annotated[str, typer.Argument(help="A Hub id, a folder or a packed folder.", metavar="MODEL")],
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", help="Answer this and exit; - reads stdin.", metavar="TEXT")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.", metavar="N")] = 512,
    exact: Annotated[bool, typer.Option("--exact", help="Give bf16's own outputs, bit for bit. Slower.")] = False,
    layout: LayoutOption = Layout.auto,
    device: Device = "auto",
    kv_cache: Annotated[KvCache, typer.Option(help="Pack the KV cache too, losslessly.")] = KvCache.bf16,
    temperature: Annotated[float, typer.Option(min=0, help="Above 0, sample.", metavar="T")] = 0,
    revision: Revision = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer a prompt from packed weights, or chat if there is none."""
    if prompt == "-":
        prompt = sys.stdin.read()
    if prompt is not None and not prompt.strip():
        raise ArgumentError("The prompt is empty. Give some text, or leave --prompt out to chat.")
    from bitfold.checkpoint import resolve
    from bitfold.checkpoint.guard import is_for_diffusers

    # A wrong name or an unsuitable model is refused before torch is imported or a weight is downloaded.
    checkpoint = resolve(model, revision=revision, download=False)
    if (checkpoint.components and not checkpoint.tensors) or is_for_diffusers(checkpoint.config or {}):
        raise ArgumentError(f"{model} is for diffusers, not a language model. Use bitfold.from_pretrained.")
    checkpoint.require_bf16()
    checkpoint.download()
    with err.status("Starting"):
        from bitfold.cli.chat import Chat

    chat = Chat(checkpoint, max_new_tokens, temperature, kv_cache is KvCache.packed)
    facts = chat.load(device=device, layout=layout.value, exact=exact)
    if prompt is None:
        note(_memory(facts))
    turns = []
    for text in _prompts(chat) if prompt is None else [prompt]:
        try:
            reply = chat.answer(text, None if as_json else _show)
        except (KeyboardInterrupt, ArgumentError) as error:
            if prompt is not None or not sys.stdin.isatty():
                raise
            note(f"\n{str(error) or 'Stopped.'}")  # and the chat goes on
            continue
        turns.append(vars(reply))
        if not as_json:
            _show("\n")
            note(_speed(reply) if prompt is None else f"\n{_memory(facts)}\n{_speed(reply)}")
    if as_json:
        print_json(facts | ({"turns": turns} if prompt is None else turns[0]))
