"""The images that a message carries: opening them, and finding their paths in what was typed."""

import os
import re
from urllib.parse import urlsplit
from urllib.request import url2pathname

from PIL import Image, ImageOps, UnidentifiedImageError

from bitfold.errors import ArgumentError
from bitfold.text import cause_of

_SUFFIX = re.compile(r"\.(?:png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic|heif)(?=$|[\s\"'`?!,;:)]|\.(?!\w))", re.I)
_QUOTES = "\"'`"
_START = re.compile(rf"(?<![^\s{_QUOTES}(])[^\s{_QUOTES}]")
_LONGEST_PATH = 1024


def open_image(path: str | os.PathLike[str]) -> Image.Image:
    """In RGB, as a viewer shows it: upright, and with white behind what is transparent."""
    try:
        with Image.open(os.path.expanduser(path)) as file:
            image = ImageOps.exif_transpose(file)
    except UnidentifiedImageError as error:
        raise ArgumentError(f"{path} is not an image that Pillow reads. Save it as PNG or JPEG.") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or cause_of(error)
        raise ArgumentError(f"Cannot read the image {path}: {cause}.") from error
    if image.mode.startswith("I;16"):  # converting would clip it to white
        image = image.convert("I").point(lambda value: value / 257)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def split_paths(message: str) -> tuple[str, list[str], list[str]]:
    """The message without the paths of image files, those files, and what looks like such a path but names none.

    A path may be as a terminal pastes a dropped file: quoted, with escaped spaces, or as a file: address.
    """
    text, files, missing, done = [], [], [], 0
    for suffix in _SUFFIX.finditer(message):
        end = suffix.end()
        first = max(done, end - _LONGEST_PATH, message.rfind("\n", done, end))
        starts = [start.start() for start in _START.finditer(message, first, end)]
        if found := next(((start, file) for start in starts if (file := _file_named(message[start:end]))), None):
            start, file = found
            if start and message[start - 1] in _QUOTES and message[end : end + 1] == message[start - 1]:
                start, end = start - 1, end + 1
            text.append(message[done:start])
            files.append(file)
            done = end
        elif starts and re.search(r"[/\\]", word := message[starts[-1] : end]):
            missing.append(word)
    rest = " ".join(filter(None, map(str.strip, [*text, message[done:]]))) if files else message
    return rest, files, missing


def _file_named(typed: str) -> str | None:
    if typed.startswith("file:///"):
        typed = url2pathname(urlsplit(typed).path)
    spellings = typed, re.sub(r"\\(.)", r"\1", typed.replace("'\\''", "'"))
    return next((path for path in map(os.path.expanduser, spellings) if os.path.isfile(path)), None)
