"""Decodes the KV pages in the pickles of 0.1, which had one base for a whole sheet.

A sheet was one head's keys or values, in steps of 32 channels. Half h of pair p of lane l of a step was in row
l / 4 + 8 (p % 2) and column 2 (l % 4) + 8 (p / 2 % 2) + h of its fragment p / 4. A key's token was its row, and a
value's its column. A packed step was a `fast` plane, and a page ended with a header of 8 bytes for each sheet.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_INLINE, _LISTED, _DENSE = 3, 64, 255  # a header's count of patches, by where they were


def states(old: dict[str, Any]) -> Tensor:
    """[2, sequences, heads, tokens, size] bf16, of the tokens from `first` to `length`."""
    heads, size, first, length = old["heads"], old["head_size"], old["first"], old["length"]
    pool, spill = old["pool"].cpu().numpy(), old["spill"].cpu().numpy().view("<u4")
    table = old["table"][:, first // 16 : length // 16].cpu().numpy()
    tails = old["tails"].cpu().view(torch.int16).numpy().view("<u2").reshape(len(table), 1, 2 * heads, -1)
    pages = np.empty((*table.shape, *tails.shape[2:]), np.uint16)
    for at in np.ndindex(table.shape):
        page = pool[table[at]]
        pages[at] = (
            _decode(page, 2 * heads, size, spill) if old["_worst_spill"] else page.view("<u2").reshape(2 * heads, -1)
        )
    # Each fragment, as [l / 4, l % 4, p / 2 % 2, p % 2, h].
    fragments = np.concatenate([pages, tails], axis=1).reshape(len(table), -1, heads, 2, size // 16, 8, 4, 2, 2, 2)
    keys, values = (
        np.einsum("sphfgtcrx->shprgfctx", fragments[:, :, :, 0]),
        np.einsum("sphfgtcrx->shpctxfrg", fragments[:, :, :, 1]),
    )
    both = np.stack([each.reshape(len(table), heads, -1, size) for each in (keys, values)])
    held = both[:, :, :, first % 16 : first % 16 + length - first]
    return torch.from_numpy(held.view(np.int16).copy()).view(torch.bfloat16).to(old["tails"].device)


def _decode(page: np.ndarray, sheets: int, size: int, spill: np.ndarray) -> np.ndarray:
    """A packed page's sheets, as a plain page held them."""
    planes = page[: sheets * 24 * size].reshape(sheets, size // 32, 768)
    headers = page[sheets * 24 * size :][: 8 * sheets].reshape(sheets, 8)
    lows = planes[..., :512].reshape(sheets, -1, 32, 16).astype(np.uint16)
    nibbles = _rotated(planes[..., 512:].copy().view("<u4"), 2).view(np.uint8).reshape(lows.shape)
    values = lows | ((nibbles & 0x87) + headers[:, :1, None, None]).astype(np.uint16) << 8
    for sheet, header in zip(values, headers, strict=True):
        count, place = header[1], int(header[4:].view("<u4")[0])
        if count == _DENSE:
            sheet ^= _rotated(spill[place : place + 2 * size], 4).view("<u2").reshape(sheet.shape) & 0x7800
        elif count <= _LISTED:
            patches = (header.view("<u2")[[2, 3, 1]] if count <= _INLINE else spill[place:].view("<u2"))[:count]
            sheet.reshape(-1)[patches >> 4] ^= (patches & 15) << 11
    return values.reshape(sheets, -1, 32, 2, 8).swapaxes(2, 3).reshape(sheets, -1)


def _rotated(words: np.ndarray, count: int) -> np.ndarray:
    """Each word, rotated left by 0, 4, 8 ... bits."""
    doubled = words.astype(np.uint64)[..., None] * np.uint64(0x100000001)
    return (doubled >> np.arange(32, 32 - 4 * count, -4, dtype=np.uint64)).astype("<u4")
