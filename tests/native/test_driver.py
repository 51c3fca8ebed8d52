"""What the library asks of NVIDIA's driver, as seen by a mock of it."""

import os
import re
import subprocess
import sys
from collections import Counter
from importlib import metadata
from pathlib import Path

import pytest

from bitfold._core import abi

PRELUDE = f"""
import ctypes, sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from launches import *
gate = lambda gpu=GPU: abi.silu_gate(A, 3, 512, B, gpu, CONTEXT)
"""


@pytest.fixture
def run(mock_driver, tmp_path):
    """Runs Python over the mock, and gives the words of each line printed."""
    if not abi.cuda_version():
        pytest.skip("needs a build with CUDA")

    def run(program, **settings):
        environment = os.environ | {"LD_LIBRARY_PATH": str(mock_driver), "BITFOLD_LIBRARY": str(abi.library_path())}
        command = [sys.executable, "-u", "-c", PRELUDE + program]
        said = subprocess.check_output(command, cwd=tmp_path, env=environment | settings, text=True)
        return [line.split() for line in said.splitlines()]

    if run("print(abi.get_device_info(0).supported)")[-1] != ["1"]:
        pytest.skip("needs a build for sm_90")
    return run


def only(kind, lines):
    return [words[1:] for words in lines if words[0] == kind]


def kernels_in(path):
    tool = metadata.distribution("nvidia-cuda-cuobjdump").locate_file("nvidia/cu13/bin/cuobjdump")
    return set(re.findall(r"(_Z\w+)\.sm_90", subprocess.check_output([tool, "--list-text", path], text=True)))


def test_each_kernel_is_found_once_in_the_fatbin_that_has_it(run, tmp_path):
    lines = run("for _ in range(2): packs(), products(), steps()")
    found = only("find", lines)
    for (number,) in only("load", lines):
        assert {name for library, name in found if library == number} <= kernels_in(tmp_path / f"{number}.fatbin")
    assert len(found) == len({launch[1] for launch in only("launch", lines)})
    assert len(found) > 0.8 * len(kernels_in(abi.library_path()))
    assert set(Counter(map(tuple, only("enlarge", lines))).values()) == {1}
    assert {(launch[0], launch[2]) for launch in only("launch", lines)} == {("1", "77")}
    assert only("retain", lines) == [["1"]]


def test_nothing_starts_or_loads_before_it_is_needed(run):
    lines = run(
        "print('version', abi.library().bitfold_driver_version()); abi.device_count(); print('counted'); gate()"
    )
    assert [words[0] for words in lines] == ["version", "init", "counted", "retain", "load", "find", "launch"]


def test_threads_share_one_load(run):
    lines = run("import threading\nfor _ in range(8): threading.Thread(target=gate).start()")
    assert [len(only(kind, lines)) for kind in ("load", "find", "launch")] == [1, 1, 8]


def test_the_threads_context_is_kept_on_its_own_gpu_and_otherwise_put_back(run):
    """The mock's contexts are their GPU's number, so the caller can make one."""
    program = """
driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
for own in (None, ctypes.c_int(0), ctypes.c_int(GPU)):
    address = None if own is None else ctypes.addressof(own)
    driver.cuCtxSetCurrent(ctypes.c_void_p(address))
    gate()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    print("kept", context.value == address, driver.mock_last_launch_was_primary())
"""
    assert only("kept", run(program)) == [["True", "1"], ["True", "1"], ["True", "0"]]


def test_a_launch_has_its_attributes_and_each_gpu_its_shared_memory(run):
    program = """
for gpu, flags in (0, abi.MULTICAST), (1, abi.NO_MULTICAST | abi.NO_OVERLAP):
    options = abi.Options(abi.ROUTE_WGMMA, flags, 256)
    abi.product(matrix(12288, 4096, abi.LAYOUT_FAST, gpu), B, 4096, 4096, None, C, 12288, options, CONTEXT)
"""
    lines = run(program)
    products = [launch for launch in only("launch", lines) if "sm90_gemm" in launch[1]]
    assert [(gpu, overlap, cluster) for gpu, _, _, overlap, cluster, *_ in products] == [
        ("0", "1", "2"),
        ("1", "0", "1"),
    ]
    assert [gpu for gpu, *_ in only("enlarge", lines)] == ["0", "1"]


def test_a_failed_load_is_reported_and_tried_again(run):
    program = "try: gate()\nexcept Exception as error: print('error', type(error).__name__, error)\ngate()"
    lines = run(program, MOCK_FAILED_LOADS="1")
    assert " ".join(*only("error", lines)) == "OutOfMemoryError out of memory: the mock's error"
    assert len(only("launch", lines)) == 1


def test_an_old_driver_is_refused_and_not_started(run):
    program = "print(abi.device_count())\ntry: gate()\nexcept Exception as error: print(error)"
    count, message = run(program, MOCK_VERSION="11080")
    assert count == ["0"]
    assert "not 11: update the driver" in " ".join(message)
