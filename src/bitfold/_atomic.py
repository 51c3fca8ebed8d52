"""Writing a small file so that it appears whole or not at all."""

import tempfile
from pathlib import Path


def write_text(path: Path, text: str) -> None:
    # A temporary folder, because a temporary file would be readable only by its owner.
    with tempfile.TemporaryDirectory(prefix=".bitfold-", dir=path.parent) as folder:
        staged = Path(folder, "staged")
        staged.write_text(text, encoding="utf-8")
        staged.replace(path)
