"""The oldest ComfyUI that has all that the loaders use."""

import re

OLDEST = "0.33.0"


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)[:3]))


def complaint() -> str | None:
    """What to tell the user, if this ComfyUI is older."""
    try:
        from comfyui_version import __version__ as found
    except ImportError:  # the oldest have no such file
        found = None
    if found and _numbers(found) >= _numbers(OLDEST):
        return None
    return f"Bitfold's nodes need ComfyUI {OLDEST} or later, and this is {found or 'older'}. Update ComfyUI."
