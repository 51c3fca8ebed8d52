"""`bitfold tune`: its file, and how products follow it. A GPU is described to the planner, and need not be present."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import bitfold
from bitfold._core import abi
from bitfold._core.routes import planning, tuning
from bitfold.bench import kernels, timing, tune
from bitfold.errors import BitfoldError
from bitfold.reports.doctor import checks
from bitfold.tensor import linear, pack
from support.checkpoints import cli

RTX4090 = abi.DeviceInfo(b"NVIDIA GeForce RTX 4090", 89, 128, 99 << 10, 1, 24 << 30, 1008 * 10**9)
GPU = tuning.identity(RTX4090)
# Against the planner's own choices: `compact` unpacks early and not late, and `fast` ties.
SAVED = tuning.Tuning(
    GPU,
    bitfold.__version__,
    [128, 256, 8192],
    fused={"compact": [100, 300, 900], "fast": [100, 201, 1000]},
    unpack={"compact": [200, 200, 1000], "fast": [101, 200, 1000]},
)


def start_afresh():
    tuning.in_use.cache_clear()
    planning._saved.cache_clear()
    planning._plan.cache_clear()
    planning._call.cache_clear()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BITFOLD_TUNING", str(tmp_path / "tuning"))
    start_afresh()
    yield tmp_path / "tuning"
    start_afresh()


@pytest.fixture
def route(monkeypatch):
    monkeypatch.setattr(abi, "get_device_info", lambda device: RTX4090)
    monkeypatch.setattr(abi, "plan_product", lambda *question: abi.plan_product_for(RTX4090, *question))

    def ask(tokens, layout="compact", shape=(24576, 4096), bits=10):
        header = (*shape, abi.LAYOUTS[layout], 0, 8)
        chosen, _ = planning._plan(header, shape[0] * shape[1] * bits // 8, 0, tokens, planning._forced.get(), 0)
        return abi.ROUTE_NAMES[chosen.route]

    return ask


def test_without_a_result_the_planner_chooses_and_nothing_is_said(route, folder, caplog):
    assert [route(256), route(8192)] == ["mma", "unpack"]
    assert not caplog.records and not folder.exists()


def test_products_follow_a_saved_result(route):
    tuning.save(SAVED)
    assert tuning.load(GPU) == SAVED
    routes = {tokens: route(tokens) for tokens in (128, 129, 256, 257, 8192, 50000)}
    assert routes == {128: "mma", 129: "unpack", 256: "unpack", 257: "mma", 8192: "mma", 50000: "mma"}


def test_the_planner_keeps_what_was_not_timed_and_ties(route):
    cases = [(64,), (256, "compact", (1024, 1024)), (256, "fast"), (50000, "fast"), (8, "plain"), (8192, "plain")]
    untuned = [route(*case) for case in cases]
    assert untuned[2:4] == ["mma", "unpack"]
    tuning.save(replace(SAVED, fused=SAVED.fused | {"compact": [900, 900, 900]}))
    start_afresh()
    assert [route(*case) for case in cases] == untuned and route(65) == "unpack"


def test_a_pack_that_decodes_slowly_loses_a_small_lead(route):
    tuning.save(replace(SAVED, fused=SAVED.fused | {"compact": [100, 300, 960]}))
    assert [route(8192), route(8192, bits=16)] == ["mma", "unpack"]


def test_a_forced_route_beats_a_saved_result(route, start_with_route):
    tuning.save(SAVED)
    with planning.forced("mma"):
        assert route(256) == "mma"
    start_with_route("mma")
    assert route(256) == "mma"
    with planning.forced("unpack"):
        assert route(8192) == "unpack"


def test_a_process_keeps_its_routes_and_asks_once(route, monkeypatch):
    saved = tuning.save(SAVED)
    assert route(256) == "unpack"
    saved.unlink()
    assert route(255) == "unpack"
    monkeypatch.setattr(planning, "tuned", None)
    assert route(256) == "unpack"


def rewrite(change):
    saved = tuning.save(SAVED)
    saved.write_bytes(change(saved.read_bytes()))


SPOILT = {
    "another GPU": (lambda: tuning.save(replace(SAVED, gpu="NVIDIA L4")), "another GPU"),
    "renamed": (lambda: tuning.save(replace(SAVED, gpu="NVIDIA L4")).rename(tuning.path(GPU)), "GPU: NVIDIA L4"),
    "another version": (lambda: tuning.save(replace(SAVED, version="0.0.1")), "Bitfold 0.0.1"),
    "cut short": (lambda: rewrite(lambda text: text[:100]), "damaged"),
    "empty": (lambda: rewrite(lambda text: b""), "damaged"),
    "a digit": (lambda: rewrite(lambda text: text.replace(b" 300,", b" 400,")), "damaged"),
    "not text": (lambda: rewrite(lambda text: b"\xff\x00\xfe" * 9), "damaged"),
    "other JSON": (lambda: rewrite(lambda text: b"[1]"), "damaged"),
    "a folder": (lambda: tuning.path(GPU).mkdir(parents=True), "cannot be read"),
}


@pytest.mark.parametrize("case", SPOILT)
def test_an_unusable_result_is_ignored_with_one_note(case, route, caplog):
    spoil, cause = SPOILT[case]
    spoil()
    assert [route(256), route(8192)] == ["mma", "unpack"]
    (note,) = caplog.messages
    assert cause in note and "bitfold tune" in note


def test_doctor_reports_the_result(route, monkeypatch):
    def told():
        (check,) = [check for check in checks.doctor()["checks"] if check["name"] == "tuning, GPU 0"]
        return f"{check['status']}: {check['detail']}"

    monkeypatch.setattr(abi, "device_count", lambda: 1)
    monkeypatch.setattr(checks, "_self_test", lambda devices: [])
    assert told().startswith("ok: none")
    saved = tuning.save(SAVED)
    assert told() == f"ok: routes follow {saved}"
    saved.write_text("{")
    assert told() == f"note: ignored: {saved} is damaged"


def test_the_default_folder_is_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("BITFOLD_TUNING")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert tuning.save(SAVED).parent == tmp_path / "bitfold" / "tuning"


def test_tuning_needs_a_gpu(folder):
    cli("tune", "--device", "cpu").refused("GPU")
    assert not folder.exists()


def test_a_folder_that_cannot_be_written_is_found_before_the_timing(folder):
    folder.write_text("a file")
    with pytest.raises(BitfoldError, match="BITFOLD_TUNING"):
        tune.run(torch.device("cuda", 0))


def test_each_time_is_saved_under_its_own_route(route, monkeypatch):
    """The products run on the CPU, under a clock that makes unpacking `fast` win from 1,024 tokens."""

    def clock(calls, settling, seconds):
        tokens, packed = len(calls[0]()), calls[0].keywords.get("packed")
        if planning._forced.get()[0] == abi.ROUTE_UNPACK:
            return tokens + 900
        return tokens * (2 if packed is not None and packed.pack_layout == "fast" else 1)

    monkeypatch.setitem(kernels.MODELS, "Qwen3-8B", kernels.Model(32, 32, 16, 32, 32))
    monkeypatch.setattr(tune, "usable_gpu", torch.device)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(timing, "sustained", clock)
    with monkeypatch.context() as host:
        host.setattr(abi, "plan_product", lambda *question: abi.Plan(abi.ROUTE_CPU))
        rows = cli("tune", "--device", "cpu", "--json").json()["rows"]
    unpacked = [(row["layout"], row["tokens"]) for row in rows if row["faster"] == "unpack"]
    assert unpacked == [("fast", tokens) for tokens in tune.TOKENS if tokens >= 1024]
    assert [route(768, "fast"), route(1024, "fast"), route(8192)] == ["mma", "unpack", "mma"]


@pytest.mark.gpu
def test_a_tuned_product_is_right_and_repeats():
    tuning.save(replace(SAVED, gpu=tuning.identity(abi.get_device_info(0))))
    weight = (0.02 * torch.randn(4096, 4096, device="cuda:0")).bfloat16()
    packed = pack(weight, "compact")
    for tokens, unpacks in ((256, True), (128, False)):
        x = weight.new_empty(tokens, 4096).normal_()
        assert (kernels.route_and_bits(packed, tokens)["route"] == "unpack") == unpacks
        y = linear(x, packed)
        kernels.check_product("The tuned route", y, x @ weight.T)
        assert torch.equal(y.view(torch.int16), linear(x, packed).view(torch.int16))
