"""Bitfold's nodes for ComfyUI. A release carries the package in bundled/; a clone uses the one that is installed."""

import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 (ComfyUI runs on 3.10, and nothing else checks when a pack is unzipped)
    raise ImportError("Bitfold needs Python 3.11 or later. Run ComfyUI with a newer Python.")

if (bundled := Path(__file__).parent / "bundled").is_dir():
    sys.path.insert(0, str(bundled))

from bitfold.integrations.comfyui.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

WEB_DIRECTORY = "web"

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "WEB_DIRECTORY"]
