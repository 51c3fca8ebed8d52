"""Input for `bitfold run`."""

import io


def pipe_in(monkeypatch, script):
    data = script if isinstance(script, bytes) else script.encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
