"""The planner's choices and predictions for cards that are not present."""

import math

import pytest

from bitfold import formats
from bitfold._core import abi
from bitfold.bench import routes
from bitfold.errors import ArgumentError
from bitfold.reports.fit import gpus
from support.checkpoints import cli

MATRIX = abi.Matrix(None, 0, 4096, 12288, 0, abi.LAYOUT_COMPACT, 0, 384)

# For `compact` and `fast`: tokens at which a whole layer is still fused, and at which all of it is unpacked.
CHOICES = {
    "rtx3090": ((2048, 3072), (4096, 6144)),
    "rtx 4080 super": ((2048, 6144), (3072, 8192)),
    "rtx4090": ((2048, 6144), (4096, 12288)),
    "rtx5090": ((2048, 4096), (3072, 8192)),
    "a100": ((384, 768), (512, 1024)),
    "l40s": ((2048, 6144), (3072, 8192)),
}


def rows(card, tokens, **options):
    return routes.run(tokens=tokens, card=gpus.device_info(card), **options)["rows"]


@pytest.mark.parametrize("card", CHOICES)
def test_each_card_turns_to_unpacking_at_its_own_length(card):
    for layout, (fused, unpacked) in zip(("compact", "fast"), CHOICES[card], strict=True):
        chosen = {
            (row["tokens"], row["route"])
            for row in rows(card, [1, 128, fused, unpacked, 32768])
            if row["layout"] == layout
        }
        assert chosen == {(1, "mma"), (128, "mma"), (fused, "mma"), (unpacked, "unpack"), (32768, "unpack")}


@pytest.mark.parametrize("card", CHOICES)
def test_the_route_chosen_is_the_one_predicted_to_be_faster(card):
    tables = (rows(card, [65, 512, 4096, 16384], route=route) for route in ("auto", "mma", "unpack"))
    for chosen, *either in zip(*tables, strict=True):
        assert chosen["predicted_speedup"] == max(row["predicted_speedup"] for row in either)


# Dense bf16 TFLOP/s with fp32 accumulation, from the tuning guide's sources, by the share that cuBLAS is given.
PUBLISHED = {
    0.95: {"3070": 40.6, "3080": 59.5, "3090": 71.2, "3090ti": 80, "a10g": 70, "l40": 181}
    | {"4070": 58, "4070ti": 80, "4080": 97, "4090": 165.2, "5070": 62, "5070ti": 88, "5080": 113, "5090": 209.5},
    0.8: {"a4000": 77, "a5000": 111, "a6000": 155, "a10": 125, "a40": 149.7, "a100": 312}
    | {"l4": 121, "l40s": 362.05, "6000ada": 364, "pro6000": 503.8},
    0.74: {"h100": 989, "h200": 989, "b200": 2250},
}


@pytest.mark.parametrize("share", PUBLISHED)
def test_rates_give_the_published_teraflops(share):
    for card, published in PUBLISHED[share].items():
        _, microseconds = abi.predict_product(gpus.device_info(card), MATRIX, 65536, abi.ROUTE_UNPACK)
        assert 2 * 4096 * 12288 * 65536 / microseconds / 1e6 == pytest.approx(published * share, rel=0.04), card


def test_unpacking_costs_less_where_l2_is_larger():
    def unpacking(card):
        info = gpus.device_info(card)
        info.bandwidth = 10**12
        packed, bf16 = abi.predict_product(info, MATRIX, 4096, abi.ROUTE_UNPACK)
        return round(packed - bf16, 3)

    by_l2 = [unpacking(card) for card in ("3090", "4060", "4070", "l4", "4080", "4090", "l40s", "b200")]
    assert by_l2 == sorted(set(by_l2), reverse=True)
    assert unpacking("4080") == unpacking("5080") and unpacking("l40s") == unpacking("5090")


@pytest.mark.parametrize("layout", formats.LAYOUTS)
def test_the_planner_and_fit_count_the_same_bits_a_weight(layout):
    card, matrix = gpus.device_info("4090"), abi.Matrix(None, 0, 4096, 12288, 0, abi.LAYOUTS[layout], 0, 8)
    card.bandwidth = 1000  # so that only reading counts
    packed, bf16 = abi.predict_product(card, matrix, 1, abi.ROUTE_MMA)
    assert 16 * packed / bf16 == pytest.approx(formats.TYPICAL_BITS[layout], abs=0.001)


def test_every_listed_card_has_a_plan():
    for card in gpus.CARDS:
        found = rows(f"{card.name} {card.sold_as_gb}GB", [1, 512])
        assert all(0.2 < row["predicted_speedup"] < 1.6 for row in found), card.name


def test_the_command_names_its_figures_as_predictions():
    result = cli("bench", "routes", "--gpu", "rtx4090", "--tokens", "512")
    said = " ".join(result.out.split())
    assert result.status == 0 and "GeForce RTX 4090" in said and "a prediction" in said
    found = cli("bench", "routes", "--gpu", "A100 40GB", "--tokens", "512", "--json").json()
    assert found["rows"] == rows("a100-40gb", [512]) != rows("a100", [512])


@pytest.mark.parametrize(("card", "cause"), [("rtx4091", "RTX 4090"), ("20GB", "no rates"), ("cpu", "no rates")])
def test_a_card_without_rates_is_refused(card, cause):
    cli("bench", "routes", "--gpu", card).refused(cause)


def test_a_prediction_needs_a_route_that_the_card_and_pack_have():
    card = gpus.device_info("rtx4090")
    for route in (abi.ROUTE_AUTO, abi.ROUTE_WGMMA, 99):
        with pytest.raises(ArgumentError, match="route"):
            abi.predict_product(card, MATRIX, 1, route)
    with pytest.raises(ArgumentError, match="plain"):
        abi.predict_product(card, abi.Matrix(None, 0, 8, 8, 0, abi.LAYOUT_PLAIN), 1, abi.ROUTE_MMA)
    assert all(map(math.isfinite, abi.predict_product(card, MATRIX, 0, abi.ROUTE_UNPACK)))
