"""Bitfold's options inside an engine, and the checks that stop a start-up."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from bitfold.config import BitfoldConfig
from bitfold.errors import ArgumentError
from bitfold.formats import LAYOUTS

MIN_CAPABILITY = 80
FIXED_WEIGHTS = (
    "Bitfold cannot replace the weights of a running server: a new pack has another size and address, and CUDA graphs "
    "point at the old one. Restart the server with the new checkpoint, or load the change as a LoRA adapter."
)

_SWITCH = {"": False, "0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


def read_config(environment: Mapping[str, str] = os.environ) -> BitfoldConfig:
    """Settings travel in the environment, which reaches every worker and needs no flag from the engine."""
    layout = environment.get("BITFOLD_LAYOUT") or "auto"
    if layout not in ("auto", *LAYOUTS):
        raise ArgumentError(f"BITFOLD_LAYOUT is {layout!r}. Set it to one of auto, {', '.join(LAYOUTS)}.")
    return BitfoldConfig(
        layout,
        exact=read_switch("BITFOLD_EXACT", environment),
        verify=read_switch("BITFOLD_VERIFY", environment),
        skip=read_list("BITFOLD_SKIP", environment),
    )


def read_kv_cache(environment: Mapping[str, str] = os.environ) -> str:
    wanted = environment.get("BITFOLD_KV_CACHE") or "auto"
    if wanted not in ("auto", "packed", "bf16"):
        raise ArgumentError(f"BITFOLD_KV_CACHE is {wanted!r}. Set it to auto, packed or bf16.")
    return wanted


def read_list(name: str, environment: Mapping[str, str] = os.environ) -> list[str]:
    return list(filter(None, map(str.strip, environment.get(name, "").split(","))))


def read_switch(name: str, environment: Mapping[str, str] = os.environ) -> bool:
    value = environment.get(name, "")
    if value.lower() not in _SWITCH:
        raise ArgumentError(f"{name} is {value!r}. Set it to 1 or 0.")
    return _SWITCH[value.lower()]


@dataclass(frozen=True)
class Engine:
    """An engine and the releases whose internals its adapter was written against."""

    name: str
    package: str
    versions: str

    @property
    def install_command(self) -> str:
        return f'pip install "{self.package}{self.versions}"'

    def installed(self) -> str | None:
        try:
            return metadata.version(self.package)
        except metadata.PackageNotFoundError:
            return None

    def check_installed(self) -> None:
        version = self.installed()
        if version is None:
            raise ArgumentError(f"{self.name} is not installed. Run {self.install_command}")
        if Version(Version(version).base_version) not in SpecifierSet(self.versions):
            raise ArgumentError(
                f"Bitfold does not support {self.name} {version}. "
                f"Install a release that it does: {self.install_command}"
            )

    def cannot_register(self, error: ImportError) -> None:
        """Only warns, since an engine that does not use Bitfold must still start."""
        logging.getLogger("bitfold").warning(
            "--quantization bitfold is not available (%s). It needs %s%s.", error, self.package, self.versions
        )

    def refuse(self, settings: Mapping[str, object]) -> None:
        """Stops if any of these settings, each under its flag, is in use."""
        if used := [flag for flag, value in settings.items() if value]:
            raise ArgumentError(
                f"Bitfold does not support {', '.join(used)} in {self.name}. "
                f"Start without {'them' if len(used) > 1 else 'it'}, or serve a bf16 checkpoint without Bitfold."
            )

    def require_exact(self, setting: str, used: bool, exact: bool) -> None:
        if used and not exact:
            raise ArgumentError(
                f"{setting} needs {self.name}'s own products: Bitfold's sum in an order that depends on the batch. "
                "Pass --exact to `bitfold serve`, or set BITFOLD_EXACT=1."
            )
