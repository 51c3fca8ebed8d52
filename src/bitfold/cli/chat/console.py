"""Reads a chat's entries from a terminal, with line editing and history."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from bitfold.cli.chat import commands
from bitfold.cli.output import note

_keys = KeyBindings()


def typed_entries() -> Iterator[str]:
    # Only menus need the cursor's position, and a terminal that does not tell it would cause a wait and a warning.
    os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")
    session: PromptSession[str] = PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        history=_history(),
        key_bindings=_keys,
        enable_suspend=True,
        output=None if sys.stdout.isatty() else create_output(sys.stderr),
    )
    note("Type a message. /help lists the commands, and /bye or Ctrl-D leaves.")
    while True:
        note("")
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                note("Use /bye or Ctrl-D to leave.")
        except EOFError:
            return


@_keys.add("enter", filter=~is_searching)
def _enter(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    # Where a terminal does not mark a paste, its lines arrive together, which typed ones never do.
    waiting = "".join(key.data for key in event.key_processor.input_queue)
    pasting = waiting.strip("\r\n\x03\x04") and not (commands.is_command(buffer.text) or commands.is_command(waiting))
    if pasting or commands.is_unfinished(buffer.text):
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


@_keys.add("escape", "enter")
def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


@_keys.add("tab")
def _tab(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\t")


def _history() -> History:
    default = platformdirs.user_state_path("bitfold", appauthor=False) / "history"
    if not (name := os.environ.get("BITFOLD_HISTORY", str(default))):
        return InMemoryHistory()
    path = Path(os.path.expanduser(name))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    except OSError as error:
        note(f"What you type is not kept for next time: cannot write {path}: {error.strerror}.")
        return InMemoryHistory()
    return FileHistory(path)
