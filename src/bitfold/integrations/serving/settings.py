"""Bitfold's options inside an engine, and the checks that stop a start-up."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from bitfold.errors import ArgumentError

METHOD = "bitfold"  # as in --quantization bitfold
LAYOUTS = ("auto", "compact", "fast")
MIN_CAPABILITY = 80

_SWITCH = {"": False, "0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


@dataclass(frozen=True)
class Options:
    """They travel in the environment, which reaches every worker and needs no flag from the engine."""

    layout: str = "auto"
    exact: bool = False
    verify: bool = False
    optional: tuple[str, ...] = ()  # patterns of the parameters that a checkpoint may lack

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Options":
        layout = environment.get("BITFOLD_LAYOUT") or "auto"
        if layout not in LAYOUTS:
            raise ArgumentError(f"BITFOLD_LAYOUT is {layout!r}. Set it to one of {', '.join(LAYOUTS)}.")
        optional = tuple(filter(None, map(str.strip, environment.get("BITFOLD_OPTIONAL", "").split(","))))
        return cls(layout, _switch(environment, "BITFOLD_EXACT"), _switch(environment, "BITFOLD_VERIFY"), optional)


def _switch(environment: Mapping[str, str], name: str) -> bool:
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
