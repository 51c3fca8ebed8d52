"""The chat's slash commands."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from bitfold.cli.chat.settings import NUMBERS, Settings
from bitfold.errors import ArgumentError

if TYPE_CHECKING:
    from bitfold.cli.chat.conversation import Chat

QUOTES = '"""'
LEAVE = ("/bye", "/exit", "/quit")
NAMES = ("/help", "/system", "/set", "/show", "/clear", *LEAVE)

_HELP = f"""\
  /system TEXT       Set the system message; /system "" removes it
  /set NAME VALUE    Set {", ".join(NUMBERS)}
  /set think         Let the model think before it answers; /set nothink stops that
  /show              Show the settings
  /clear             Forget the conversation
  /bye               Leave, as do /exit, /quit and Ctrl-D

Alt-Enter starts a new line. Text between {QUOTES} and {QUOTES} is one message, even if it starts with a slash.
To show a vision model an image, put the file's path in a message, or drop the file on the terminal.
Up and Ctrl-R find earlier messages. Ctrl-C stops an answer, or clears the line."""

# A path or a comment in code also starts with a slash, and is a message.
_COMMAND = re.compile(r"\s*/(?!\*)[^\s/.]*(\s|$)")
_OLLAMA_NAMES = {"num-predict": "max-new-tokens"}


def is_command(text: str) -> bool:
    return bool(_COMMAND.match(text))


def is_unfinished(text: str) -> bool:
    """Whether a message, or a command's text, opens with quotes that are not closed yet."""
    opening = re.match(rf"\s*(/[\w ]+)?{QUOTES}", text)
    return opening is not None and QUOTES not in text[opening.end() :]


def piped_entries(lines: Iterable[str]) -> Iterator[str]:
    """Each line is a message or a command, except between quotes."""
    entry: list[str] = []
    for line in lines:
        entry.append(line)
        if QUOTES in line if len(entry) > 1 else not is_unfinished(line):
            yield "".join(entry)
            entry.clear()
    if entry:
        raise ArgumentError(f"The input ends inside a message that opens with {QUOTES}. Close it.")


def unquoted(text: str) -> str:
    quoted = len(text) >= 2 * len(QUOTES) and text.startswith(QUOTES) and text.endswith(QUOTES)
    return text[len(QUOTES) : -len(QUOTES)].strip("\n") if quoted else text


def first_word(text: str) -> tuple[str, str]:
    """In lower case, and the rest as it was typed."""
    word, rest = [*text.split(maxsplit=1), "", ""][:2]
    return word.lower(), rest


def obey(line: str, chat: "Chat") -> str:
    """Carries out a command, and gives what to tell the user."""
    name, rest = first_word(line)
    if name in ("/help", "/?", "/"):
        return _HELP
    if name == "/clear":
        chat.clear()
        return "Forgot the conversation."
    if name == "/system":
        return _system(rest, chat.settings)
    if name == "/set" and rest:
        return _set(rest, chat)
    if name in ("/set", "/show"):
        return _show(chat.settings)
    guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, NAMES, n=1))
    raise ArgumentError(f"There is no command {name}, and nothing was sent.{guess} /help lists the commands.")


def _system(text: str, settings: Settings) -> str:
    if text:
        settings.system = None if text in ('""', "''") else unquoted(text) or None
    return f"System message: {settings.system}" if settings.system else "There is no system message."


def _set(text: str, chat: "Chat") -> str:
    name, value = first_word(text)
    if name == "parameter":  # as in Ollama
        name, value = first_word(value)
    if name == "system":
        return _system(value, chat.settings)
    if name in ("think", "nothink") and not value:
        chat.settings.think = name == "think"
        return chat.thinking_caveat() or f"Thinking is {'on' if chat.settings.think else 'off'}."
    name = name.replace("_", "-")
    if (name := _OLLAMA_NAMES.get(name, name)) not in NUMBERS:
        raise ArgumentError(f"Cannot set {text!r}. Give think, nothink, or one of {', '.join(NUMBERS)} with a value.")
    chat.settings.set_number(name, value)
    idle = name in ("top-p", "top-k", "seed") and not chat.settings.sampling()["do_sample"]
    return f"{name} is {chat.settings.number(name)}." + " It has no effect while the temperature is 0." * idle


def _show(settings: Settings) -> str:
    rows = {name: settings.number(name) for name in NUMBERS} | {"think": settings.think, "system": settings.system}
    lines = [f"  {name:<16}{'not set' if value is None else value}" for name, value in rows.items()]
    way = "Answers are sampled." if settings.sampling()["do_sample"] else "The likeliest token is taken."
    return "\n".join([*lines, way])
