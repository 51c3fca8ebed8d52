"""Is this machine set up for Bitfold? Each finding that is not fine comes with a remedy."""

import json
import os
import platform
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import bitfold
from bitfold._core import abi
from bitfold._core.routes import tuning
from bitfold.errors import BitfoldError
from bitfold.reports.result import Report

_SELF_TEST = "bitfold.reports.doctor.selftest"

# A package, and the oldest release that works.
_REQUIRED = {
    "torch": (2, 11),
    "transformers": (5, 17),
    "huggingface_hub": (1, 0),
    "accelerate": (1, 0),
    "numpy": (1, 26),
}
_OPTIONAL = ("diffusers", "peft", "lm_eval", "vllm", "sglang")
_FEATURES = ("avx2", "fma", "avx512f", "avx512bw", "avx512_bf16", "amx_bf16", "asimd", "bf16", "sve")
_SELF_TEST_SECONDS = 300
_REBUILD = "Reinstall Bitfold with `pip install --force-reinstall --no-deps .` in its clone"


@dataclass(frozen=True)
class Check:
    name: str
    status: str  # "ok"; "note" where Bitfold works, but not at its best; "problem" where something will fail
    detail: str
    remedy: str | None = None


def doctor() -> Report:
    """Checks versions, the native library, the CPU, the driver and the GPUs, and runs a self-test on each device."""
    checks = list(_versions())
    devices: list[str] = []
    try:
        checks += [_library(), _header(), *_examples()]
    except BitfoldError as error:
        remedy = "Unset BITFOLD_LIBRARY." if os.environ.get("BITFOLD_LIBRARY") else f"{_REBUILD}."
        checks.append(Check("library", "problem", str(error), remedy))
    else:
        gpus = {f"cuda:{index}": _gpu(index) for index in range(abi.device_count())}
        checks += [_cpu(), _driver(len(gpus)), *gpus.values()]
        devices = ["cpu", *(device for device, check in gpus.items() if check.status == "ok")]
        checks += [_tuning(index) for index, check in enumerate(gpus.values()) if check.status == "ok"]
        checks += _self_test(devices)
    ok = all(check.status != "problem" for check in checks)
    return Report(kind="doctor", ok=ok, checks=[asdict(check) for check in checks])


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> Iterator[Check]:
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield Check("bitfold", "ok", f"{bitfold.__version__}, on {system}")
    for package, oldest in _REQUIRED.items():
        version = _version(package)
        if version and tuple(map(int, re.findall(r"\d+", version)[:2])) >= oldest:
            yield Check(package, "ok", version)
        else:
            detail = f"{version} is too old" if version else "not installed"
            yield Check(package, "problem", detail, f"Run `pip install '{package}>={oldest[0]}.{oldest[1]}'`.")
    extras = [f"{package} {version}" for package in _OPTIONAL if (version := _version(package))]
    yield Check("extras", "ok", ", ".join(extras) or "none installed")


def _cuda(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def _library() -> Check:
    api, cuda = abi.api_version(), abi.cuda_version()
    detail = f"{abi.library_path()}, API {api}, {f'built for {_cuda(cuda)}' if cuda else 'CPU only'}"
    if api < abi.API_VERSION:
        return Check("library", "problem", f"{detail}; the package needs API {abi.API_VERSION}", f"{_REBUILD}.")
    return Check("library", "ok", detail)


def _header() -> Check:
    if (path := abi.header_path()).is_file():
        return Check("header", "ok", str(path))
    return Check("header", "note", f"{path} is missing; only C programs need it", f"{_REBUILD}.")


def _examples() -> Iterator[Check]:
    """The folder that a C program is built against, and the examples in it."""
    prefix = abi.header_path().parents[1]
    for name, path, needed in (("C prefix", prefix, "lib"), ("C examples", prefix / "examples", "c/Makefile")):
        if (path / needed).exists():
            yield Check(name, "ok", str(path))
        else:
            yield Check(name, "note", f"{path / needed} is missing; only C programs need it", f"{_REBUILD}.")


def _read(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


def _cpu() -> Check:
    info = _read("/proc/cpuinfo")
    name = re.search(r"^model name\s*: (.+)", info, re.MULTILINE)
    flags = re.search(r"^(?:flags|Features)\s*: (.+)", info, re.MULTILINE)
    features = [feature for feature in _FEATURES if flags and feature in flags[1].split()]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    kernels = abi.cpu_kernels()
    parts = [name[1] if name else platform.machine(), f"{cores} cores", " ".join(features), f"{kernels} kernels"]
    detail = "; ".join(filter(None, parts))
    if lowered := os.environ.get("BITFOLD_CPU"):
        return Check(
            "CPU", "note", f"{detail}, with BITFOLD_CPU={lowered}", "Unset BITFOLD_CPU for the fastest kernels."
        )
    if kernels == "portable":
        return Check("CPU", "note", detail, "These kernels are slow. Use a GPU, or a CPU with AVX2 or NEON.")
    return Check("CPU", "ok", detail)


def _driver(gpus: int) -> Check:
    served, built = abi._installed_driver(), abi.cuda_version()
    release = re.search(r"\b\d{3}\.\d+(\.\d+)?\b", _read("/proc/driver/nvidia/version"))
    if not served and release:
        remedy = "Install the driver's libraries. In a container, start it with `--gpus all`."
        return Check("driver", "problem", f"NVIDIA {release[0]} is loaded, but libcuda.so.1 is not found", remedy)
    if not served:
        remedy = "If this machine has an NVIDIA GPU, install its driver (580 or later); a container needs `--gpus all`."
        return Check("driver", "note", "no NVIDIA driver, so models run on the CPU", remedy)
    detail = f"NVIDIA {release[0] if release else 'driver'}, serving {_cuda(served)}"
    if not built:
        return Check(
            "driver", "problem", f"{detail}, but the library is CPU only", f"{_REBUILD}, with BITFOLD_CUDA=all."
        )
    if served // 1000 < built // 1000:
        remedy = (
            f"Update the driver to one that serves CUDA {built // 1000}, or build Bitfold with an older CUDA toolkit."
        )
        return Check("driver", "problem", f"{detail}, but the library needs {_cuda(built)}", remedy)
    if not gpus and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        hidden = f"{detail}; CUDA_VISIBLE_DEVICES={visible!r} leaves no GPU"
        return Check("driver", "note", hidden, "Unset CUDA_VISIBLE_DEVICES to use a GPU.")
    if not gpus:
        remedy = "See what `nvidia-smi` says. Reboot after a driver update; a container needs `--gpus all`."
        return Check("driver", "note", f"{detail}, but it shows no GPU, so models run on the CPU", remedy)
    return Check("driver", "ok", detail)


def _gpu(index: int) -> Check:
    name = f"GPU {index}"
    try:
        info = abi.get_device_info(index)
    except BitfoldError as error:
        return Check(name, "problem", str(error), "See what `nvidia-smi` says, and reboot if it fails too.")
    detail = f"{info.name.decode(errors='replace')}, sm_{info.capability}, {info.memory_bytes >> 20:,} MiB"
    if info.supported:
        return Check(name, "ok", detail)
    if info.capability < 80:
        remedy = "Bitfold needs Ampere (sm_80) or later. Use such a GPU, or the CPU with `--device cpu`."
    else:
        remedy = f"{_REBUILD}, with BITFOLD_CUDA={info.capability}."
    return Check(name, "problem", f"{detail}; not supported", remedy)


def _tuning(index: int) -> Check:
    name, gpu = f"tuning, GPU {index}", tuning.identity(abi.get_device_info(index))
    try:
        saved = tuning.load(gpu)
    except tuning.UnusableTuningError as error:
        return Check(name, "note", f"ignored: {error}", f"Run `bitfold tune --device cuda:{index}`.")
    if saved is None:
        return Check(name, "ok", "none, so the planner predicts the routes; `bitfold tune` measures them")
    return Check(name, "ok", f"routes follow {tuning.path(gpu)}")


def _run_self_test(devices: list[str]) -> tuple[dict[str, Any], str]:
    """What the self-test told about each subject, and why it stopped, should that have been early."""
    program = f"import sys; sys.path[:] = sys.argv[1:]; from {_SELF_TEST} import main; main({devices!r})"
    command = [sys.executable, "-c", program, *map(str, sys.path)]
    try:
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SELF_TEST_SECONDS)
    except (subprocess.TimeoutExpired, OSError) as error:
        return {}, str(error) if isinstance(error, OSError) else f"no answer in {_SELF_TEST_SECONDS} s"
    lines = [json.loads(line) for line in run.stdout.splitlines() if line.startswith('{"subject"')]
    last_words = run.stderr.strip().rpartition("\n")[2] or f"ended with status {run.returncode:#x}"
    cause = f"crashed ({signal.strsignal(-run.returncode)})" if run.returncode < 0 else last_words
    return {line["subject"]: line for line in lines}, cause


def _self_test(devices: list[str]) -> Iterator[Check]:
    told, cause = _run_self_test(devices)
    if "torch" not in told:
        yield Check("self-test", "problem", f"did not start: {cause}", "Run `pip install --force-reinstall torch`.")
        return
    if len(devices) > 1 and not told["torch"]["gpus"]:
        build = f"built for CUDA {told['torch']['cuda']}" if told["torch"]["cuda"] else "a CPU-only build"
        remedy = "Install a torch built for a CUDA version that the driver serves: see pytorch.org/get-started."
        yield Check("torch on GPU", "problem", f"torch, {build}, cannot use the GPU", remedy)
        devices = ["cpu"]
    for device in devices:
        name = f"self-test, {device}"
        if device in told and not told[device]["failure"]:
            yield Check(name, "ok", "both layouts pack, unpack and multiply correctly")
            continue
        first = "Try BITFOLD_CPU=portable" if device == "cpu" else "Free the GPU if another program fills it"
        remedy = f"{first}. {_REBUILD}. If it still fails, report it with this output."
        yield Check(name, "problem", told[device]["failure"] if device in told else cause, remedy)
        if device not in told:
            return
