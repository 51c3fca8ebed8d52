"""Bitfold as a quantization method of diffusers."""

import copy
import shutil
from contextlib import nullcontext

import pytest
import torch
from packaging.version import Version

import bitfold
from bitfold import BitfoldConfig
from bitfold.checkpoint import resolve
from bitfold.checkpoint import save_file as save_packed
from bitfold.nn import summarize
from released.make import digests
from support import pipelines
from support.checkpoints import contents, flip_bit
from support.hub import mock_hub
from support.pipelines import assert_close, assert_packed, diffusers, expected, packed, source
from support.torch_helpers import attention, distance, random, same_bits

EXACT = BitfoldConfig(exact=True)


def transformer(folder, **options):
    return diffusers.FluxTransformer2DModel.from_pretrained(folder, subfolder="transformer", **options)


def test_a_pipeline_is_packed_as_it_loads_and_saved_packed(tmp_path, device):
    every_part = diffusers.PipelineQuantizationConfig("bitfold", {"exact": True})
    pipeline = pipelines.load(source("flux"), quantization_config=every_part).to(device)
    assert_packed(pipeline)
    assert torch.equal(pipelines.draw(pipeline), expected("flux", device))
    pipeline.save_pretrained(tmp_path)
    assert all(part.packed for part in resolve(tmp_path).components.values())
    for again in (
        diffusers.DiffusionPipeline.from_pretrained(tmp_path, device_map=device),
        bitfold.from_pretrained(tmp_path, device),
    ):
        assert_packed(again)
        assert_close(pipelines.draw(again), expected("flux", device))


def test_one_model(tmp_path, device):
    plain = transformer(source("flux"), dtype=torch.bfloat16)
    for folder in (source("flux"), packed("flux")):
        model = copy.deepcopy(transformer(folder, quantization_config=EXACT, device_map=device))
        assert model.proj_out.weight.exact and model.device.type == device
        assert digests(model.cpu().state_dict()) == digests(plain.state_dict())
    assert type(model) is type(plain) and model.get_memory_footprint(False) == summarize(model).held_bytes
    model.save_pretrained(tmp_path, safe_serialization=False)
    assert b"bitfold" not in b"".join(contents(tmp_path).values())
    assert digests(type(plain).from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict()) == digests(
        plain.state_dict()
    )


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_kwargs")
@pytest.mark.parametrize("settings", [None, {"use_reentrant": True}])
def test_preparing_for_kbit_training_keeps_the_packs(settings):
    prepare = pytest.importorskip("peft").prepare_model_for_kbit_training
    model = prepare(transformer(packed("flux")), gradient_checkpointing_kwargs=settings)
    assert model.is_gradient_checkpointing and summarize(model).share_packed > 0.9


def test_arguments_that_only_concern_the_loader():
    assert summarize(transformer(packed("flux"), low_cpu_mem_usage=False)).share_packed > 0.9
    with pytest.raises(bitfold.BitfoldError, match="output_loading_info is for transformers"):
        bitfold.from_pretrained(packed("flux"), subfolder="transformer", output_loading_info=True)


def test_only_a_tensor_of_another_size_is_new():
    options = {"in_channels": 32, "out_channels": 16, "ignore_mismatched_sizes": True, "dtype": torch.bfloat16}
    twin, twin_info = transformer(source("flux"), low_cpu_mem_usage=False, output_loading_info=True, **options)
    hosted, info = transformer(packed("flux"), output_loading_info=True, **options)
    assert info == twin_info and [name for name, *_ in info["mismatched_keys"]] == ["x_embedder.weight"]
    torch.nn.init.zeros_(twin.x_embedder.weight)
    for model in (hosted, bitfold.from_pretrained(packed("flux"), "cpu", subfolder="transformer", **options)):
        assert digests(model.state_dict()) == digests(twin.state_dict()) and model.x_embedder.weight.requires_grad
        assert list(summarize(model).skipped["newly initialised"]) == ["x_embedder.weight"]


def test_damage_is_named(tmp_path):
    shutil.copytree(packed("flux") / "transformer", tmp_path / "transformer")
    flip_bit(tmp_path / "transformer/diffusion_pytorch_model.safetensors", 200_000)
    with pytest.raises(bitfold.BitfoldError, match="is damaged"):
        transformer(tmp_path)


def test_a_pipeline_goes_to_the_hub_and_back(tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as hub:
        pipelines.load(packed("flux")).push_to_hub("owner/small")
        assert b"bitfold" in hub.models["owner/small"]["README.md"]
        assert_packed(diffusers.DiffusionPipeline.from_pretrained("owner/small"))


def test_from_pipe_shares_the_packed_parts():
    pipeline = bitfold.compress(pipelines.load(source("flux")))
    other = diffusers.FluxImg2ImgPipeline.from_pipe(pipeline, dtype=torch.bfloat16)
    assert other.transformer is pipeline.transformer
    assert_packed(other)


@torch.no_grad()
def test_group_offloading_to_disk_works_or_loses_nothing(tmp_path):
    from diffusers.hooks import apply_group_offloading

    module, x = bitfold.compress(attention()), random(3, 128)
    wanted = module(x)
    refused = Version(diffusers.__version__) >= Version("0.44")
    with (
        pytest.raises(ValueError, match="Disk offloading is not supported.*PackedTensor") if refused else nullcontext()
    ):
        apply_group_offloading(
            module, torch.device("cpu"), offload_type="leaf_level", offload_to_disk_path=str(tmp_path)
        )
    assert same_bits(module(x), wanted) and same_bits(module(x), wanted)


@pytest.mark.slow
def test_a_single_file(tmp_path):
    file = pipelines.write_single_file(source("unet"), tmp_path / "model.safetensors")
    options = {"config": str(source("unet")), "subfolder": "unet", "dtype": torch.bfloat16}
    model = diffusers.UNet2DConditionModel.from_single_file(str(file), quantization_config=EXACT, **options)
    assert summarize(model).share_packed > 0.9
    assert digests(model.state_dict()) == digests(pipelines.load(source("unet")).unet.state_dict())


def test_dequantize_gives_the_ordinary_model(tmp_path):
    model, plain = transformer(packed("flux")).dequantize(), transformer(source("flux"), dtype=torch.bfloat16)
    assert digests(model.state_dict()) == digests(plain.state_dict()) and not summarize(model).packed_source_bytes
    model.save_pretrained(tmp_path)
    assert b"bitfold" not in b"".join(contents(tmp_path).values())


def test_the_files_decide_and_not_the_config(tmp_path):
    folders, wanted = (source("flux"), packed("flux")), digests(transformer(packed("flux")).state_dict())
    for number, (weights, config) in enumerate((folders, folders[::-1])):
        out = shutil.copytree(weights / "transformer", tmp_path / str(number) / "transformer")
        shutil.copy(config / "transformer/config.json", out)
        model = transformer(out.parent, dtype=torch.bfloat16, ignore_mismatched_sizes=True)
        assert digests(model.state_dict()) == wanted and bool(summarize(model).packed_source_bytes) == bool(number)


def test_a_push_of_fewer_shards_replaces_the_earlier_ones(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        transformer(source("flux")).save_pretrained(tmp_path / "old", max_shard_size="500KB")
        hub.models["owner/small"] = contents(tmp_path / "old") | {"lora.safetensors": b"mine"}
        (model := transformer(packed("flux"))).proj_out.bias.data.fill_(3)
        model.push_to_hub("owner/small")
        assert (type(model).from_pretrained("owner/small").proj_out.bias == 3).all()
        assert "lora.safetensors" in hub.models["owner/small"]


def test_from_single_file_takes_packs_and_fp8_but_no_scales(tmp_path):
    kind, state = diffusers.FluxTransformer2DModel, transformer(source("flux"), dtype=torch.bfloat16).state_dict()
    options = {"config": str(source("flux")), "subfolder": "transformer", "dtype": torch.bfloat16}
    save_packed(file := tmp_path / "packed.safetensors", state)
    assert digests(kind.from_single_file(str(file), **options).state_dict()) == digests(state)
    narrow = {name: value.to(torch.float8_e4m3fn) for name, value in state.items()}
    model = kind.from_single_file(dict(narrow), quantization_config=EXACT, **options)
    assert digests(model.state_dict()) == digests({name: value.bfloat16() for name, value in narrow.items()})
    with pytest.raises(bitfold.BitfoldError, match="already quantised"):
        kind.from_single_file(narrow | {"proj_out.scale_weight": torch.ones(1)}, quantization_config=EXACT, **options)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_repeated_blocks_share_their_graphs(backend):
    torch.manual_seed(0)
    sizes = {
        "attention_head_dim": 64,
        "num_attention_heads": 2,
        "joint_attention_dim": 128,
        "pooled_projection_dim": 128,
    }
    plain = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=0, num_single_layers=3, axes_dims_rope=(16, 24, 24), **sizes
    )
    packed_model = bitfold.compress(copy.deepcopy(plain.bfloat16().requires_grad_(False)))
    x = random(1, 4, 16).requires_grad_()
    inputs = [x, random(1, 3, 128), random(1, 128), torch.ones(1), torch.zeros(4, 3), torch.zeros(3, 3)]

    def run(model):
        y = model(*inputs)[0]
        return y, torch.autograd.grad(y.square().sum(), x)[0]

    torch.compiler.reset()
    packed_model.compile_repeated_blocks(fullgraph=True, backend=backend)
    with torch._dynamo.config.patch(recompile_limit=2):  # the first block's input has other strides, as in bf16
        assert all(distance(*pair) < 0.04 for pair in zip(run(packed_model), run(plain), strict=True))
    other = copy.deepcopy(packed_model)
    assert other.single_transformer_blocks[0].proj_out._reference is False
