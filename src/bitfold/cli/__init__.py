"""The `bitfold` command. However it fails, it prints one message and exits non-zero."""

import errno
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from bitfold.errors import BitfoldError
from bitfold.text import clean

__all__ = ["main"]


_OUT_OF_MEMORY = ("out of memory", "allocate memory", "bad_alloc", "start new thread", "failed to map segment")
_STOPS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]
_SIGPIPE_STATUS = 141  # as a shell reports it


class _Stopped(BaseException):
    """A signal, raised so that half-written output is cleared away."""


def _stop(number: int, frame: object) -> NoReturn:
    raise _Stopped(signal.Signals(number))


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def _explain(error: BaseException) -> str:
    chain = _chain(error)
    # Host libraries wrap what is raised inside their loaders.
    if ours := next((link for link in chain if isinstance(link, BitfoldError)), None):
        return str(ours)
    for link in chain:
        text = str(link).lower()
        if isinstance(link, MemoryError) or any(sign in text for sign in _OUT_OF_MEMORY):
            place = "The GPU" if "cuda" in text else "This machine"
            return f"{place} ran out of memory. Close other programs or use a smaller model; see `bitfold fit`."
    text = str(error).strip()
    if text and isinstance(error, OSError | ValueError | ImportError):
        return text
    return f"{type(error).__name__}: {text}".rstrip(": .") + ". Set BITFOLD_DEBUG=1 to see where this was raised."


def _is_closed_pipe(error: Exception) -> bool:
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None and error.winerror is None  # as the C library reports a write to one
    return isinstance(error, BrokenPipeError)


def _run(arguments: Sequence[str] | None) -> int | str | None:
    """Runs a command, and gives its exit status."""
    from bitfold.cli.app import build

    try:
        build()(list(sys.argv[1:] if arguments is None else arguments) or ["--help"], prog_name="bitfold")
    except SystemExit as done:
        for cause in _chain(done):
            if isinstance(cause, KeyboardInterrupt | BrokenPipeError):  # typer exits without a word after these
                raise cause from None
        if sys.stdout:
            sys.stdout.flush()
        return done.code
    return 0


def _use_utf8() -> None:
    """On Windows, Python gives pipes and files a legacy code page, which lacks most of what a model can write."""
    if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    _use_utf8()
    # A signal that is ignored, as under nohup, stays so.
    handled = [number for number in _STOPS if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in handled:
            signal.signal(number, _stop)
        sys.exit(_run(arguments))
    except KeyboardInterrupt:
        message, status = "Interrupted.", 128 + signal.SIGINT
    except _Stopped as stopped:
        message, status = f"Stopped by {stopped.args[0].name}.", 128 + stopped.args[0]
    except Exception as error:
        if _is_closed_pipe(error):
            message, status = "The output was closed before all of it was written.", _SIGPIPE_STATUS
        elif os.environ.get("BITFOLD_DEBUG") == "1":
            raise
        else:
            message, status = _explain(error), 1
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
    try:
        sys.stdout.flush()
    except (OSError, AttributeError):
        # Python would try again as it exits, and print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    with suppress(OSError):
        print(f"bitfold: {clean(message)}", file=sys.stderr)
    sys.exit(status)
