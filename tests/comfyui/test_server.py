"""The nodes against the stock ones, through a real ComfyUI. Needs $COMFYUI_DIR: see CONTRIBUTING.md."""

import json
import re
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from bitfold import checkpoint
from bitfold.text import size

from .server import CHECKOUT, NODE_PACK, Node, PromptFailed, serving

pytestmark = pytest.mark.skipif(not CHECKOUT, reason="COMFYUI_DIR names no checkout of ComfyUI")

FAMILIES = ["flux", "wan"]
MODES = ["bf16-classic", "fp16-classic", "bf16-dynamic", "fp16-dynamic"]
OUR_CLIP = "BitfoldLoadTextEncoders"
WIDGETS = {"BOOLEAN": bool, "INT": int, "FLOAT": float, "STRING": str, "COMBO": str}
seeds = count()  # a new one keeps ComfyUI from answering out of its cache


@pytest.fixture(scope="module", params=[*MODES, *(pytest.param(f"{m}-gpu", marks=pytest.mark.gpu) for m in MODES)])
def mode(request):
    """What ComfyUI holds the diffusion model as, its patcher, and where it runs."""
    return request.param


@pytest.fixture(scope="module")
def server(mode, models, tmp_path_factory):
    flags = [f"--{mode[:4]}-unet", "--cache-classic"]
    flags += [] if "gpu" in mode else ["--cpu", "--disable-pinned-memory"]
    flags += ["--disable-dynamic-vram"] if "classic" in mode else []
    flags += ["--disable-cuda-malloc"] if "fp16" in mode else []  # offloaded layers then go through reused buffers
    with serving(tmp_path_factory.mktemp(mode), models, Path(__file__).with_name("probes.py"), flags) as running:
        yield running


def stock(name):
    return Node("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")


def ours(name, fused=False):
    return Node("BitfoldLoadDiffusionModel", unet_name=f"{name}.safetensors", fused=fused)


def from_packed(name):
    return ours(f"{name}-packed")


def with_lora(model, family, strength=1.0, kind="LoraLoaderModelOnly"):
    return Node(kind, model=model, lora_name=f"{family}.safetensors", strength_model=strength)


def as_on_a_gpu(model, mode):
    """A CPU would compute in fp32, whatever the weights are held as."""
    return Node("ModelComputeDtype", model=model, dtype=mode[:4])


def sampled(model, family, seed, hooks=None, prompt=None):
    prompt = negative = prompt or Node("ProbePrompt", width=64 if family == "flux" else 4096)
    if hooks:
        prompt = Node("ConditioningSetProperties", cond_NEW=prompt, strength=1.0, set_cond_area="default", hooks=hooks)
    if family != "wan":
        empty = Node("EmptySD3LatentImage", width=32, height=32, batch_size=1)
    else:
        empty = Node("EmptyHunyuanLatentVideo", width=32, height=32, length=1, batch_size=1)
    how = {"steps": 2, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0, "seed": seed}
    # With hooks the negative prompt runs too, so the weights change back and forth.
    how |= {"cfg": 2.0 if hooks else 1.0, "negative": negative}
    return Node("KSampler", model=model, positive=prompt, latent_image=empty, **how)


def same_bits(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and a.flatten().view(torch.uint8).equal(
        b.flatten().view(torch.uint8)
    )


def assert_same_values(got, expected):
    """Stock dynamic VRAM saves an unpatched weight in the file's type, not the model's."""
    assert got.keys() == expected.keys()
    assert [name for name in got if not same_bits(got[name], expected[name].to(got[name].dtype))] == []


def agree(server, prompts, reference=stock, loaders=(ours,)):
    """Runs `prompts(loader)` in order for each loader, and returns the latents, which must be the reference's."""
    expected = [server.latent(node) for node in prompts(reference)]
    assert all(latent.isfinite().all() and latent.std() > 0 for latent in expected)
    for loader in loaders:
        got = [server.latent(node) for node in prompts(loader)]
        assert list(map(same_bits, got, expected)) == [True] * len(expected)
    return expected


def memory(server, model, family):
    return server.run(Node("ProbeMemory", model=model, after=sampled(model, family, next(seeds))))["facts"][0]


@pytest.mark.parametrize("name", [*FAMILIES, "flux-diffusers"])
def test_a_plain_or_packed_file_gives_the_stock_loaders_latents(server, mode, name):
    family = name.split("-")[0]

    def prompts(load):
        model = as_on_a_gpu(load(name), mode)
        return [sampled(model, family, 0), sampled(load(name), family, 0)]

    agree(server, prompts, loaders=(ours, from_packed))


@pytest.mark.parametrize("family", FAMILIES)
def test_loras_added_rescaled_stacked_and_removed(server, mode, family):
    def prompts(load):
        base = as_on_a_gpu(load(family), mode)
        full, half = with_lora(base, family), with_lora(base, family, 0.5)
        bypass = with_lora(base, family, kind="LoraLoaderBypassModelOnly")
        return [sampled(model, family, 0) for model in (base, full, half, with_lora(half, family), bypass, base)]

    latents = agree(server, prompts, loaders=(ours, from_packed))
    assert [same_bits(latent, latents[0]) for latent in latents] == [True, False, False, False, False, True]


@pytest.mark.parametrize("family", FAMILIES)
def test_hooks(server, mode, family):
    hook = Node("CreateHookLoraModelOnly", lora_name=f"{family}.safetensors", strength_model=0.7)

    def prompts(load):
        base = as_on_a_gpu(load(family), mode)
        patched = with_lora(base, family)
        hooked = [sampled(model, family, 0, hook) for model in (base, patched)]
        return [sampled(base, family, 0), *hooked, sampled(base, family, 0)]

    latents = agree(server, prompts, loaders=(ours, from_packed))
    assert [same_bits(latent, latents[0]) for latent in latents] == [True, False, False, True]


@pytest.mark.parametrize("family", FAMILIES)
def test_merging_with_packed_and_stock_models(server, mode, family):
    def prompts(load):
        pairs = [(load, load), (load, stock), (stock, load)]
        merges = [Node("ModelMergeSimple", model1=a(family), model2=b(f"{family}-other"), ratio=0.3) for a, b in pairs]
        return [sampled(as_on_a_gpu(model, mode), family, 0) for model in (*merges, load(family))]

    latents = agree(server, prompts)
    assert not same_bits(latents[0], latents[-1])


def offloaded(model, mode, share=2.0):
    return Node("ProbeOffload", model=as_on_a_gpu(model, mode), share=share)


@pytest.mark.parametrize("family", FAMILIES)
def test_offloaded_layers_are_streamed_packed(server, mode, family):
    def prompts(load):
        base = load(family)
        models = offloaded(base, mode, 0.5), offloaded(with_lora(base, family), mode), base
        return [sampled(model, family, 0) for model in models]

    agree(server, prompts, loaders=(ours, from_packed))
    plain, packed = (memory(server, offloaded(load(family), mode), family)["streamed"] for load in (stock, ours))
    assert 0.6 * plain < packed < 0.75 * plain


def test_layers_fetched_ahead_and_replayed_as_graphs(server, mode):
    if mode != "bf16-dynamic-gpu":
        pytest.skip("ComfyUI does this only under dynamic VRAM on a GPU")

    def prompts(load):
        cases = (load("flux"), True), (with_lora(load("flux"), "flux"), False)
        return [Node("ProbePrefetch", model=model, graphs=graphs) for model, graphs in cases]

    agree(server, prompts, loaders=(ours, from_packed))


def test_a_write_moves_a_weights_pin_or_is_refused_under_dynamic_vram(server, mode):
    model = offloaded(ours("flux"), mode)
    write = Node("ProbeWrite", model=model, after=sampled(model, "flux", next(seeds)))
    if "dynamic" in mode:
        with pytest.raises(PromptFailed, match="dynamic VRAM has already staged"):
            server.run(write)
    else:
        assert server.run(write)["facts"] == [{"pinned": [True] * 3, "left_pinned": False}]
    assert same_bits(*(server.latent(sampled(offloaded(load("flux"), mode), "flux", 0)) for load in (ours, stock)))


@pytest.mark.parametrize("family", FAMILIES)
def test_comfyui_is_told_the_true_size(server, mode, family):
    plain = memory(server, stock(family), family)
    assert plain["dynamic"] == ("dynamic" in mode)
    for load in (ours, from_packed):
        base = load(family)
        for model, grows in ((base, False), (with_lora(base, family), "fp16-classic" in mode), (base, False)):
            facts = memory(server, model, family)
            assert facts["kinds"] == sorted(["PackedWeight", *plain["kinds"]])
            assert facts["mapped"] == [facts["dynamic"] and load is from_packed]
            assert facts["reported"] == pytest.approx(facts["held"], rel=0.01)
            assert facts["dynamic"] or facts["loaded"] == facts["reported"]
            assert (facts["held"] < 0.75 * plain["held"]) != grows


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stock_save_node_writes_the_stock_file(server, family):
    for change in (lambda model: model, lambda model: with_lora(model, family)):
        expected, got = (load_file(server.save("ModelSave", model=change(load(family)))) for load in (stock, ours))
        assert_same_values(got, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_packed_file_is_smaller_and_samples_alike(server, models, mode, family):
    for model in (ours(family), *([with_lora(ours(family), family), stock(family)] if "bf16" in mode else [])):
        packed, plain = (server.save(kind, model=model) for kind in ("BitfoldSavePacked", "ModelSave"))
        assert packed.stat().st_size < 0.75 * plain.stat().st_size
        assert "prompt" in checkpoint.resolve(packed).metadata
        for path in (packed, plain):
            shutil.copy(path, models / "diffusion_models")
        latents = [server.latent(sampled(node, family, 0)) for node in (ours(packed.stem), stock(plain.stem))]
        assert same_bits(*latents)


def encoded(clip):
    return Node("ProbeEncoded", conditioning=Node("CLIPTextEncode", clip=clip, text="a fox"))


@pytest.fixture
def once_for_each_patcher(mode):
    if "fp16" in mode:
        pytest.skip("the diffusion model's type does not change this slow test")


def test_a_text_encoder(server, mode, once_for_each_patcher):
    def loader(kind, name):
        return Node(kind, clip_name=f"{name}.safetensors", type="stable_diffusion")

    def prompts(clip):
        lora = {"lora_name": "clip.safetensors", "strength_model": 0.0, "strength_clip": 1.0}
        patched = Node("LoraLoader", model=stock("flux"), clip=clip, **lora)[1]
        hook = Node("CreateHookLora", **lora)
        hooked = Node("SetClipHooks", clip=clip, hooks=hook, apply_to_conds=False, schedule_clip=False)
        return [encoded(each) for each in (clip, hooked, patched, clip)]

    reference, *loaders = loader("CLIPLoader", "clip"), *(loader(OUR_CLIP, name) for name in ("clip", "clip-packed"))
    latents = agree(server, prompts, reference, loaders)
    # Under dynamic VRAM, ComfyUI hooks one copy of a text encoder and runs another.
    assert [same_bits(latent, latents[0]) for latent in latents] == [True, "dynamic" in mode, False, True]
    assert "Bitfold: clip.safetensors. Packed: " in server.log
    expected, got = (load_file(server.save("CLIPSave", clip=clip)) for clip in (reference, loaders[0]))
    assert_same_values(got, expected)


def test_a_whole_checkpoint_loads_and_saves(server, models, once_for_each_patcher):
    def loader(name):
        return Node("BitfoldLoadCheckpoint", ckpt_name=f"{name}.safetensors", fused=False)

    def prompts(whole):
        latent = sampled(whole, "sd3", 0, prompt=Node("CLIPTextEncode", clip=whole[1], text="a fox"))
        return [latent, Node("ProbeDecoded", image=Node("VAEDecode", samples=latent, vae=whole[2]))]

    saved = server.save("BitfoldSavePacked", model=loader("whole"), clip=loader("whole")[1], vae=loader("whole")[2])
    shutil.copy(saved, models / "checkpoints")
    reference = Node("CheckpointLoaderSimple", ckpt_name="whole.safetensors")
    agree(server, prompts, reference, [loader(name) for name in ("whole", saved.stem)])
    wholes = reference, loader(saved.stem)
    expected, got = (load_file(server.save("CheckpointSave", model=w, clip=w[1], vae=w[2])) for w in wholes)
    assert_same_values(got, expected)


def test_a_compiled_model(server, once_for_each_patcher):
    agree(server, lambda model: [sampled(model, "flux", 0)], stock("flux"), [Node("ProbeCompile", model=ours("flux"))])


def test_fused_products_are_close_where_they_apply(server, mode):
    exact, fused = (server.latent(sampled(as_on_a_gpu(ours("flux", on), mode), "flux", 0)) for on in (False, True))
    assert (fused - exact).norm() < 0.02 * exact.norm()
    counted = [Node("ProbeFused", model=as_on_a_gpu(ours("flux", on), mode)) for on in (False, True)]
    assert [memory(server, model, "flux")["fused"] > 0 for model in counted] == [False, "bf16" in mode]


def shown(server, model):
    return server.shown(model, Node("ProbeMemory", model=model, after=sampled(model, "flux", next(seeds))))


@pytest.mark.parametrize(("name", "cause"), [("flux-trained", "bf16 cannot hold"), ("flux-scaled", "is quantized")])
def test_other_files_go_to_the_stock_loader_and_say_why(server, name, cause):
    agree(server, lambda load: [sampled(load(name), "flux", 0)])
    assert re.match(f"Loaded unpacked: .*{cause}", shown(server, ours(name)))


@pytest.mark.parametrize("name", ["flux-fp16", "flux-mixed"])
def test_fp16_that_was_cast_from_bf16_is_packed(server, models, mode, name):
    def prompts(load):
        base = as_on_a_gpu(load(name), mode)
        return [sampled(model, "flux", 0) for model in (base, with_lora(base, "flux"), load(name))]

    expected = agree(server, prompts)[-1]
    held, plain = (memory(server, load(name), "flux")["held"] for load in (ours, stock))
    assert held < 0.75 * plain
    text = shown(server, ours(name))
    assert text.startswith(f"Packed: {size(held)} instead of {size(plain)}")
    assert ("not bf16's: 1 of 19 large layers" in text) == (name == "flux-mixed")
    assert_same_values(*(load_file(server.save("ModelSave", model=load(name))) for load in (ours, stock)))
    saved = Path(shutil.copy(server.save("BitfoldSavePacked", model=ours(name)), models / "diffusion_models"))
    assert same_bits(server.latent(sampled(ours(saved.stem), "flux", 0)), expected)
    facts = memory(server, ours(saved.stem), "flux")
    assert facts["from_fp16"] or mode.startswith("bf16-classic")
    assert facts["mapped"] == [facts["dynamic"]] and facts["held"] < 0.75 * plain


def test_so_is_such_a_text_encoder(server, once_for_each_patcher):
    reference, packed = (
        Node(kind, clip_name="clip-fp16.safetensors", type="stable_diffusion") for kind in ("CLIPLoader", OUR_CLIP)
    )
    agree(server, lambda clip: [encoded(clip)], reference, [packed])
    assert server.shown(packed, Node("SaveLatent", samples=encoded(packed), filename_prefix="x")).startswith("Packed")


def test_the_save_node_shows_its_file_and_size(server):
    text = server.shown(Node("BitfoldSavePacked", model=ours("flux"), filename_prefix="shown"))
    (path,) = (server.base / "output").glob("shown*")
    assert text == f"Saved {path} ({size(path.stat().st_size)})."


def test_bad_files_are_named(server, models):
    damaged = bytearray((models / "diffusion_models/flux-packed.safetensors").read_bytes())
    damaged[len(damaged) // 2] ^= 1
    (models / "diffusion_models/damaged.safetensors").write_bytes(damaged)
    with pytest.raises(PromptFailed, match="Tensor .* in .*damaged.safetensors is damaged"):
        server.latent(sampled(ours("damaged"), "flux", 0))
    with pytest.raises(PromptFailed, match="does not recognise the model in unknown.safetensors"):
        server.latent(sampled(ours("unknown"), "flux", 0))


def test_the_stock_loader_refuses_a_packed_file(server):
    for family in FAMILIES:
        with pytest.raises(PromptFailed, match="in load_unet"):
            server.latent(sampled(stock(f"{family}-packed"), family, 0))


def test_the_example_workflows_fit_the_servers_nodes(server):
    known = json.loads(server.request("/object_info"))
    offered = json.loads(server.request("/workflow_templates"))["bitfold"]
    assert len(offered) == 4
    for name in offered:
        workflow = json.loads((NODE_PACK / f"example_workflows/{name}.json").read_text())
        nodes = {node["id"]: node for node in workflow["nodes"] if node["type"] != "MarkdownNote"}
        for node in nodes.values():
            declared = known[node["type"]]["input"]
            inputs = declared["required"] | declared.get("optional", {})
            assert all(inputs[link["name"]][0] == link["type"] for link in node["inputs"])
            widgets = [kind for kind, *_ in inputs.values() if isinstance(kind, list) or kind in WIDGETS]
            values = [value for value in node["widgets_values"] if value != "fixed"]  # the seed's second widget
            for kind, value in zip(widgets, values, strict=True):
                assert (
                    isinstance(value, WIDGETS[kind])
                    if isinstance(kind, str)
                    else value in kind or ".safetensors" in value
                )
        for _, source, output, _, _, kind in workflow["links"]:
            assert known[nodes[source]["type"]]["output"][output] == kind
