"""The settings behind every entry point, and the rule for what is packed. Imports no torch."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from bitfold import formats
from bitfold._pickles import stable
from bitfold.errors import ArgumentError


class _Method(StrEnum):
    """diffusers reads a method's `value`."""

    BITFOLD = "bitfold"


METHOD = _Method.BITFOLD.value  # the `quant_method` of a packed folder
SKIPPED = "named in skip"


@stable
@dataclass
class BitfoldConfig:
    """How a model is packed. It is also the `quantization_config` of transformers and diffusers."""

    layout: str = "auto"
    exact: bool = False  # give the bf16 model's own outputs bit for bit, more slowly
    merge: bool = True  # multiply q/k/v, and gate/up, as one matrix
    verify: bool = False  # also decode each tensor of a packed folder, and check it against its source's SHA-256
    skip: Sequence[str] = ()  # weights or modules to leave unpacked: "lm_head", "layers.0", "*.router"
    fast_generate: bool = True  # let `generate()` replay CUDA graphs
    save_packed: bool | None = None  # whether `model.save_pretrained` writes packs; None: if the host's loader made it

    quant_method: ClassVar[str] = _Method.BITFOLD

    def __post_init__(self) -> None:
        formats.check_layout(self.layout)
        skip = [self.skip] if isinstance(self.skip, str) else () if self.skip is None else self.skip
        if not isinstance(skip, list | tuple | set | frozenset) or not all(isinstance(each, str) for each in skip):
            raise ArgumentError('skip takes names of weights or modules, or patterns such as "*.router".')
        self.skip = tuple(skip)
        for name in ("exact", "merge", "verify", "fast_generate", "save_packed"):
            if isinstance(value := getattr(self, name), str):  # "false" would count as true
                raise ArgumentError(f"{name} is True or False, not the text {value!r}.")

    @classmethod
    def of(cls, config: object, **flags: Any) -> "BitfoldConfig":
        """The settings of a call that takes either a config or its fields."""
        loose = cls(**flags)
        if config is None:
            return loose
        if isinstance(config, dict) and config.get("quant_method", METHOD) == METHOD:
            config = cls.from_dict(config)
        if not isinstance(config, BitfoldConfig):
            raise ArgumentError(f"Bitfold takes a BitfoldConfig, not a {type(config).__name__}.")
        if loose != cls():
            raise ArgumentError(f"Give either a BitfoldConfig or {', '.join(flags)}, not both.")
        return BitfoldConfig(**asdict(config))

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> "BitfoldConfig":
        given = {name: value for name, value in settings.items() if name != "quant_method"}
        if unknown := given.keys() - {field.name for field in fields(cls)}:
            raise ArgumentError(f"Bitfold has no setting {min(unknown)!r}. Correct it, or upgrade Bitfold.")
        return cls(**given)

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD, **asdict(self), "skip": list(self.skip)}

    def saving_packed(self) -> "BitfoldConfig":
        """The settings as a host's own loader takes them."""
        return replace(self, save_packed=self.save_packed is not False)

    @property
    def merges(self) -> bool:
        """A merged product sums in another order than torch's, so exact mode has none."""
        return self.merge and not self.exact

    def skips(self, name: str) -> bool:
        return any(matches(name, pattern) for pattern in self.skip)


def method_of(quantization: Any) -> object:
    """The method of a host's `quantization_config`, which is an object, a dict or None."""
    if isinstance(quantization, dict):
        return quantization.get("quant_method")
    return getattr(quantization, "quant_method", None)


def matches(name: str, pattern: str) -> bool:
    """Whether `pattern` fits a run of whole words in a dotted name: "layers.1" is not in "layers.10.weight"."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def reason_to_keep(dtype: object, shape: Sequence[int]) -> str | None:
    """Why a tensor is not packed, whatever its values. `dtype` is torch's, or a safetensors name such as "BF16"."""
    if (kind := str(dtype).removeprefix("torch.")) not in ("BF16", "bfloat16"):
        return f"{kind}, not bf16"
    if sum(size > 1 for size in shape) < 2 or not math.prod(shape):
        return "not a matrix"
    if not formats.fits_one_pack(shape):
        return "too large for one pack"
    return None


def typical_bytes(dtype: object, shape: Sequence[int], nbytes: int, layout: str) -> int:
    """What a tensor of `nbytes` will take if its values are a trained model's. One that would grow is kept."""
    if reason_to_keep(dtype, shape):
        return nbytes
    return min(nbytes, math.ceil(formats.padded_weights(shape) * formats.TYPICAL_BITS[layout] / 8))
