import shutil
from functools import cache

import accelerate
import pytest
import torch
from checkpoints import contents, edit_json, flip_bit, matrix, same_bits
from safetensors.torch import load_file, save_file

import bitfold
from bitfold import _products
from bitfold.checkpoint import packing, resolve, verifying
from bitfold.nn import summarize

diffusers = pytest.importorskip("diffusers")
pipelines = pytest.importorskip("pipelines")

KINDS = ["flux", pytest.param("unet", marks=pytest.mark.slow)]
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda kind: pipelines.write(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="module")
def packed(source, tmp_path_factory):
    @cache
    def make(kind):
        packing.pack(resolve(source(kind)), out := tmp_path_factory.mktemp("packed"))
        return out

    return make


@pytest.fixture(scope="module")
def expected(source):
    return cache(lambda kind, device: pipelines.draw(pipelines.load(source(kind)).to(device)))


def assert_packed(pipeline):
    for name, part in pipeline.components.items():
        if isinstance(part, torch.nn.Module):
            summary = summarize(part)
            assert summary.share_packed > (0.5 if name == "vae" else 0.9), f"{name}: {summary}"
            assert summary.held_bytes < summary.source_bytes * (1 if name == "vae" else 0.85)


def assert_close(image, expected):
    assert (image.view(torch.float32) - expected.view(torch.float32)).abs().mean() < 0.02


@pytest.mark.parametrize("kind", KINDS)
def test_exact_compress_gives_the_same_image(source, expected, kind, device):
    pipeline = pipelines.load(source(kind)).to(device)
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            bitfold.compress(part, exact=True)
    assert_packed(pipeline)
    assert torch.equal(pipelines.draw(pipeline), expected(kind, device))


@pytest.mark.parametrize("layout", ["compact", pytest.param("fast", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_compressed_pipeline_runs_fused_products(source, expected, kind, layout, device, monkeypatch):
    pipeline = bitfold.compress(pipelines.load(source(kind)), layout=layout).to(device)
    assert_packed(pipeline)
    fused, results = _products.fused, []
    monkeypatch.setattr(_products, "fused", lambda *args: results.append(fused(*args)) or results[-1])
    assert_close(pipelines.draw(pipeline), expected(kind, device))
    assert len(results) > 20 and all(result is not None for result in results)


@pytest.mark.parametrize("from_pack", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_pipeline_loads_packed(source, packed, expected, kind, from_pack, device):
    folder = (packed if from_pack else source)(kind)
    pipeline = bitfold.from_pretrained(folder, device=device, exact=True, verify=True)
    assert_packed(pipeline)
    assert torch.equal(pipelines.draw(pipeline), expected(kind, device))


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("offload", ["model", "sequential", "group"])
@pytest.mark.parametrize("kind", KINDS)
def test_cpu_offload_keeps_the_image_and_the_packs(packed, expected, kind, offload, exact, device):
    pipeline = bitfold.from_pretrained(packed(kind), device=device, exact=exact)
    resident = pipelines.draw(pipeline)
    assert torch.equal(resident, expected(kind, device)) or not exact
    pipeline.to("cpu")
    if offload == "group":
        pipeline.enable_group_offload(torch.device(device), offload_type="leaf_level", use_stream=device == "cuda")
    elif (offload, device) == (
        "sequential",
        "cpu",
    ):  # the pipeline's own method asks for "cpu:0", where even bf16 fails
        for part in pipeline.components.values():
            if isinstance(part, torch.nn.Module):
                accelerate.cpu_offload(part, torch.device("cpu"))
    else:
        getattr(pipeline, f"enable_{offload}_cpu_offload")(device=device)
    for _ in range(2):
        image = pipelines.draw(pipeline)
        assert torch.equal(image, resident) if exact else assert_close(image, resident) is None
    assert_packed(pipeline)
    assert not any(weight.is_cuda for weight in pipelines.denoiser(pipeline).parameters())


def test_a_pipeline_folder_comes_back_byte_for_byte(source, packed, tmp_path):
    checkpoint = resolve(packed("flux"))
    assert set(checkpoint.components) == {"transformer", "vae", "text_encoder", "text_encoder_2"}
    assert verifying.verify(checkpoint, resolve(source("flux"))) == []
    assert packing.unpack(checkpoint, tmp_path / "back") == []
    assert contents(tmp_path / "back") == contents(source("flux"))


def test_plain_diffusers_refuses_a_packed_folder(packed):
    lenient = {"ignore_mismatched_sizes": True, "low_cpu_mem_usage": False}
    with pytest.raises(ValueError, match="bitfold"):
        diffusers.FluxTransformer2DModel.from_pretrained(packed("flux"), subfolder="transformer", **lenient)
    with pytest.raises(ValueError, match="bitfold"):
        pipelines.load(packed("flux"))


def test_one_component_joins_an_ordinary_pipeline(source, packed, expected):
    transformer = bitfold.from_pretrained(packed("flux"), subfolder="transformer", device="cpu", exact=True)
    assert isinstance(transformer, diffusers.FluxTransformer2DModel) and summarize(transformer).share_packed > 0.9
    assert torch.equal(pipelines.draw(pipelines.load(source("flux"), transformer=transformer)), expected("flux", "cpu"))
    pipeline = bitfold.from_pretrained(packed("flux"), device="cpu", transformer=transformer, text_encoder_2=None)
    assert pipeline.transformer is transformer and pipeline.text_encoder_2 is None


def test_a_sharded_variant_is_packed_and_loaded(source, expected, tmp_path):
    folder = shutil.copytree(source("flux"), tmp_path / "both")
    plain = pipelines.load(folder)
    plain.save_pretrained(folder, variant="bf16", max_shard_size="400KB")
    plain.transformer.float().save_pretrained(folder / "transformer")
    save_file({"copy": torch.zeros(4)}, folder / "flux.safetensors")
    checkpoint = resolve(folder, variant="bf16")
    assert len(checkpoint.components["transformer"].shards) > 1 and checkpoint.left_out == ["flux.safetensors"]
    packing.pack(checkpoint, tmp_path / "packed")
    assert verifying.variant_of(resolve(tmp_path / "packed")) == "bf16"
    for name, options in [(folder, {"variant": "bf16"}), (tmp_path / "packed", {})]:
        pipeline = bitfold.from_pretrained(name, device="cpu", exact=True, **options)
        assert_packed(pipeline)
        assert torch.equal(pipelines.draw(pipeline), expected("flux", "cpu"))
    with pytest.raises(bitfold.BitfoldError, match="variant 'fp16'"):
        bitfold.from_pretrained(folder, variant="fp16")


def test_other_types_are_cast_only_on_request(source, expected, tmp_path, caplog):
    folder = shutil.copytree(source("flux"), tmp_path / "mixed")
    plain = pipelines.load(source("flux"))
    for name in ("vae", "text_encoder"):
        plain.components[name].float().save_pretrained(folder / name)
    weights = load_file(source("flux") / "transformer" / WEIGHTS)
    weights["proj_out.weight"] = weights["proj_out.weight"].float()
    save_file(weights, folder / "transformer" / WEIGHTS, {"format": "pt"})
    packing.pack(resolve(folder), tmp_path / "packed")
    kept = bitfold.from_pretrained(tmp_path / "packed", device="cpu", exact=True)
    assert kept.vae.dtype == kept.text_encoder.dtype == kept.transformer.proj_out.weight.dtype == torch.float32
    assert "vae is torch.float32" in caplog.text
    cast = bitfold.from_pretrained(tmp_path / "packed", device="cpu", exact=True, dtype=torch.bfloat16)
    assert_packed(cast)
    assert torch.equal(pipelines.draw(cast), expected("flux", "cpu"))
    cast.transformer = kept.transformer
    assert torch.equal(pipelines.draw(cast), expected("flux", "cpu"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_pipeline_is_saved_packed(source, expected, kind, tmp_path, device):
    bitfold.save_pretrained(bitfold.from_pretrained(source(kind), device=device), tmp_path / "saved")
    assert verifying.verify(resolve(tmp_path / "saved"), resolve(source(kind))) == []
    pipeline = bitfold.from_pretrained(tmp_path / "saved", device=device, exact=True)
    assert torch.equal(pipelines.draw(pipeline), expected(kind, device))
    packing.unpack(resolve(tmp_path / "saved"), tmp_path / "back")
    assert torch.equal(pipelines.draw(pipelines.load(tmp_path / "back").to(device)), expected(kind, device))


@pytest.mark.parametrize("load", [bitfold.from_pretrained, lambda folder: bitfold.compress(pipelines.load(folder))])
def test_diffusers_own_save_gives_bf16_files(source, tmp_path, load):
    (pipeline := load(source("flux"))).save_pretrained(tmp_path)
    assert_packed(pipeline)
    for name, part in resolve(source("flux")).components.items():
        saved = dict(resolve(tmp_path / name).stream())
        assert saved.keys() == part.tensors.keys()
        assert all(same_bits(saved[tensor], value) for tensor, value in part.stream())


@pytest.mark.parametrize("from_pack", [False, True])
def test_a_single_file_loads_as_a_model_or_a_pipeline(source, expected, tmp_path, from_pack, device):
    name = pipelines.write_single_file(source("unet"), tmp_path / "model v1.safetensors")
    if from_pack:
        packing.pack(resolve(name), name := tmp_path / "packed")
    options = {"device": device, "exact": True, "config": source("unet")}
    unet = bitfold.from_pretrained(name, model_class=diffusers.UNet2DConditionModel, subfolder="unet", **options)
    assert summarize(unet).share_packed > 0.9 and unet.device.type == device
    plain = pipelines.load(source("unet"), unet=unet).to(device)
    assert torch.equal(pipelines.draw(plain), expected("unet", device))
    vae = bitfold.compress(plain.vae, exact=True)
    pipeline = bitfold.from_pretrained(name, model_class=diffusers.StableDiffusionPipeline, vae=vae, **options)
    assert_packed(pipeline)
    assert torch.equal(pipelines.draw(pipeline), expected("unet", device))


def test_a_single_file_needs_its_class(source, tmp_path):
    name = shutil.copy(source("flux") / "transformer" / WEIGHTS, tmp_path / "flux.safetensors")
    with pytest.raises(bitfold.BitfoldError, match="model_class"):
        bitfold.from_pretrained(name)


@pytest.mark.slow
@pytest.mark.parametrize("exact", [True, False])
def test_lora_loads_fuses_and_unloads(source, expected, device, exact):
    target = "transformer.transformer_blocks.0.attn.to_v"
    lora = {f"{target}.lora_A.weight": matrix(4, 128) * 20, f"{target}.lora_B.weight": matrix(128, 4) * 20}
    images = []
    for pipeline in (
        pipelines.load(source("flux")).to(device),
        bitfold.from_pretrained(source("flux"), device, exact=exact),
    ):
        pipeline.load_lora_weights(dict(lora))
        images.append(pipelines.draw(pipeline))
        pipeline.fuse_lora()
        pipeline.unload_lora_weights()
        images.append(pipelines.draw(pipeline))
    assert_packed(pipeline)
    for reference, image in zip(images[:2], images[2:], strict=True):
        assert not torch.equal(reference, expected("flux", device))
        assert torch.equal(image, reference) if exact else assert_close(image, reference) is None


@pytest.mark.slow
def test_a_video_model_with_layers_that_it_keeps_in_fp32(tmp_path, device):
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 64, "text_dim": 128, "ffn_dim": 256, "num_layers": 2}
    diffusers.WanTransformer3DModel(**sizes).bfloat16().save_pretrained(tmp_path / "source")
    packing.pack(resolve(tmp_path / "source"), tmp_path / "packed")
    plain = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "source", dtype=torch.bfloat16).to(device)
    model = bitfold.from_pretrained(tmp_path / "packed", device, exact=True)
    inputs = [value.to(device) for value in (matrix(1, 16, 2, 4, 4) * 50, torch.tensor([500]), matrix(1, 8, 128) * 50)]
    with torch.no_grad():
        assert same_bits(model(*inputs).sample, plain(*inputs).sample)
    assert summarize(model).share_packed > 0.6 and "float32, not bf16" in summarize(model).skipped


def test_faults_name_the_tensor(source, packed, tmp_path):
    damaged = shutil.copytree(packed("flux"), tmp_path / "damaged")
    flip_bit(damaged / "transformer" / WEIGHTS, -1)
    with pytest.raises(bitfold.BitfoldError, match=r"Tensor \S+ in .*transformer.* is damaged"):
        bitfold.from_pretrained(damaged, device="cpu")
    bare = shutil.copytree(source("flux"), tmp_path / "bare")
    (bare / "vae" / WEIGHTS).unlink()
    with pytest.raises(bitfold.BitfoldError, match="no weights for its vae"):
        bitfold.from_pretrained(bare, device="cpu")
    model = shutil.copytree(source("flux") / "transformer", tmp_path / "model")
    edit_json(model / "config.json", lambda config: config.update(num_layers=2))
    with pytest.raises(bitfold.BitfoldError, match="lacks the tensor transformer_blocks.1"):
        bitfold.from_pretrained(model, device="cpu")
    edit_json(model / "config.json", lambda config: config.update(num_layers=1, in_channels=32))
    with pytest.raises(bitfold.BitfoldError, match="shape .* x_embedder.weight"):
        bitfold.from_pretrained(model, device="cpu")


def test_a_pipeline_file_cannot_choose_what_is_imported(source, tmp_path):
    folder = shutil.copytree(source("flux"), tmp_path / "copy")
    edit_json(folder / "model_index.json", lambda index: index.update(vae=["subprocess", "Popen"]))
    with pytest.raises(bitfold.BitfoldError, match="'Popen' of 'subprocess'"):
        bitfold.from_pretrained(folder, device="cpu")
