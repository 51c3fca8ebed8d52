import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import bitfold
from bitfold.checkpoint import packing, resolve, verifying
from bitfold.nn import summarize
from support import pipelines
from support.checkpoints import cli, contents, edit_json, flip_bit, same_bits
from support.pipelines import KINDS, assert_packed, diffusers, expected, packed, source

WEIGHTS = "diffusion_pytorch_model.safetensors"


def test_a_pipeline_folder_comes_back_byte_for_byte(tmp_path):
    checkpoint = resolve(packed("flux"))
    assert set(checkpoint.components) == {"transformer", "vae", "text_encoder", "text_encoder_2"}
    assert verifying.verify(checkpoint, resolve(source("flux"))) == []
    assert packing.unpack(checkpoint, tmp_path / "back") == []
    assert contents(tmp_path / "back") == contents(source("flux"))


def test_a_stray_pickle_is_left_out_but_a_part_s_pickled_weights_are_refused(tmp_path):
    folder = shutil.copytree(source("flux"), tmp_path / "source")
    (folder / "scheduler/state.pt").write_text("mine")
    assert cli("pack", folder, tmp_path / "packed", "--json").json()["left_out"] == ["scheduler/state.pt"]
    assert_packed(bitfold.from_pretrained(folder, device="cpu"))
    (folder / "vae" / WEIGHTS).rename(folder / "vae/weights.pt")
    cli("pack", folder, tmp_path / "again").refused("vae", "weights.pt")


def test_plain_diffusers_refuses_a_packed_folder(without_bitfold):
    lenient = {"ignore_mismatched_sizes": True, "low_cpu_mem_usage": False}
    with pytest.raises(ValueError, match="bitfold"):
        diffusers.FluxTransformer2DModel.from_pretrained(packed("flux"), subfolder="transformer", **lenient)
    with pytest.raises(ValueError, match="bitfold"):
        pipelines.load(packed("flux"))


def test_a_sharded_variant_is_packed_and_loaded(tmp_path):
    folder = shutil.copytree(source("flux"), tmp_path / "both")
    plain = pipelines.load(folder)
    plain.save_pretrained(folder, variant="bf16", max_shard_size="400KB")
    plain.transformer.float().save_pretrained(folder / "transformer")
    save_file({"copy": torch.zeros(4)}, folder / "flux.safetensors")
    checkpoint = resolve(folder, variant="bf16")
    assert len(checkpoint.components["transformer"].shards) > 1 and checkpoint.others == ["flux.safetensors"]
    packing.pack(checkpoint, tmp_path / "packed")
    assert verifying.variant_of(resolve(tmp_path / "packed")) == "bf16"
    for name, options in [(folder, {"variant": "bf16"}), (tmp_path / "packed", {})]:
        pipeline = bitfold.from_pretrained(name, device="cpu", exact=True, **options)
        assert_packed(pipeline)
        assert torch.equal(pipelines.draw(pipeline), expected("flux", "cpu"))
    with pytest.raises(bitfold.BitfoldError, match="variant 'fp16'"):
        bitfold.from_pretrained(folder, variant="fp16")


def test_other_types_are_cast_only_on_request(tmp_path, caplog):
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
    for mixed in (kept, diffusers.DiffusionPipeline.from_pretrained(tmp_path / "packed")):
        pipelines.assert_close(pipelines.draw(mixed), expected("flux", "cpu"))
    cast = bitfold.from_pretrained(tmp_path / "packed", device="cpu", exact=True, dtype=torch.bfloat16)
    assert_packed(cast)
    assert torch.equal(pipelines.draw(cast), expected("flux", "cpu"))
    cast.transformer = kept.transformer
    assert torch.equal(pipelines.draw(cast), expected("flux", "cpu"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_pipeline_is_saved_packed(kind, tmp_path, device):
    bitfold.save_pretrained(bitfold.from_pretrained(source(kind), device=device), tmp_path / "saved")
    assert verifying.verify(resolve(tmp_path / "saved"), resolve(source(kind))) == []
    pipeline = bitfold.from_pretrained(tmp_path / "saved", device=device, exact=True)
    assert torch.equal(pipelines.draw(pipeline), expected(kind, device))
    packing.unpack(resolve(tmp_path / "saved"), tmp_path / "back")
    assert torch.equal(pipelines.draw(pipelines.load(tmp_path / "back").to(device)), expected(kind, device))


@pytest.mark.parametrize("load", [bitfold.from_pretrained, lambda folder: bitfold.compress(pipelines.load(folder))])
def test_diffusers_own_save_gives_bf16_files(tmp_path, load):
    (pipeline := load(source("flux"))).save_pretrained(tmp_path)
    assert_packed(pipeline)
    for name, part in resolve(source("flux")).components.items():
        saved = dict(resolve(tmp_path / name).stream())
        assert saved.keys() == part.tensors.keys()
        assert all(same_bits(saved[tensor], value) for tensor, value in part.stream())


@pytest.mark.parametrize("from_pack", [False, True])
def test_a_single_file_loads_as_a_model_or_a_pipeline(tmp_path, from_pack, device):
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


@pytest.fixture
def flat(tmp_path):
    """A pipeline with no subfolders, as the DDPM ones were published."""
    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[64], layers_per_block=1, **blocks).bfloat16()
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
    for save in (unet.save_pretrained, pipeline.scheduler.save_pretrained, pipeline.save_config):
        save(tmp_path / "flat")
    return tmp_path / "flat"


def test_a_pipeline_with_its_model_at_the_top(flat, tmp_path):
    def denoised(unet):
        return unet(torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0)).bfloat16(), 5).sample

    wanted = denoised(pipelines.load(flat).unet)
    packing.pack(resolve(flat), packed := tmp_path / "packed")
    for folder in (flat, packed):
        pipeline = bitfold.from_pretrained(folder, device="cpu", exact=True)
        assert isinstance(pipeline, diffusers.DDIMPipeline)
        assert_packed(pipeline)
        alone = bitfold.from_pretrained(folder, device="cpu", exact=True, model_class=diffusers.UNet2DModel)
        assert same_bits(denoised(pipeline.unet), wanted) and same_bits(denoised(alone), wanted)
    assert isinstance(bitfold.from_pretrained(flat / WEIGHTS, device="cpu"), diffusers.UNet2DModel)
    assert_packed(pipelines.load(packed))


def test_a_subfolder_wins_over_the_model_at_the_top(flat):
    pipelines.load(flat).unet.save_pretrained(flat / "unet")
    checkpoint = resolve(flat)
    assert (list(checkpoint.components), checkpoint.others) == (["unet"], [WEIGHTS])
    assert_packed(bitfold.from_pretrained(flat, device="cpu"))


def test_a_single_file_needs_its_class(tmp_path):
    name = shutil.copy(source("flux") / "transformer" / WEIGHTS, tmp_path / "flux.safetensors")
    with pytest.raises(bitfold.BitfoldError, match="model_class"):
        bitfold.from_pretrained(name)


def test_faults_name_the_tensor(tmp_path):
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
    with pytest.raises(bitfold.BitfoldError, match="lacks the tensors 'transformer_blocks.1"):
        bitfold.from_pretrained(model, device="cpu")
    edit_json(model / "config.json", lambda config: config.update(num_layers=1, in_channels=32))
    with pytest.raises(bitfold.BitfoldError, match="x_embedder.weight .* shape"):
        bitfold.from_pretrained(model, device="cpu")


def test_a_pipeline_file_cannot_choose_what_is_imported(tmp_path):
    folder = shutil.copytree(source("flux"), tmp_path / "copy")
    edit_json(folder / "model_index.json", lambda index: index.update(vae=["subprocess", "Popen"]))
    with pytest.raises(bitfold.BitfoldError, match="'Popen' of 'subprocess'"):
        bitfold.from_pretrained(folder, device="cpu")


def test_a_pipeline_cannot_be_allowed_to_lack_tensors():
    with pytest.raises(bitfold.BitfoldError, match="allow_missing is for transformers"):
        bitfold.from_pretrained(source("flux"), device="cpu", allow_missing="vae.*")


def test_a_part_of_diffusers_own_transformers_class_is_packed(tmp_path):
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
    from transformers import CLIPConfig, CLIPImageProcessor

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    checker = StableDiffusionSafetyChecker(CLIPConfig(vision_config=sizes | {"image_size": 32})).bfloat16()
    folder = shutil.copytree(source("unet"), tmp_path / "source")
    checker.save_pretrained(folder / "safety_checker")
    entry = ["stable_diffusion", "StableDiffusionSafetyChecker"]
    edit_json(folder / "model_index.json", lambda index: index.update(safety_checker=entry))
    packing.pack(resolve(folder), tmp_path / "packed")
    loaded = bitfold.from_pretrained(
        tmp_path / "packed", device="cpu", feature_extractor=CLIPImageProcessor()
    ).safety_checker
    assert summarize(loaded).share_packed > 0.9
    assert all(same_bits(loaded.state_dict()[name], value) for name, value in checker.state_dict().items())
