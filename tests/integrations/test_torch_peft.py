"""LoRA on a packed model, beside the same steps on the bf16 one."""

import pytest
import torch

import bitfold
from bitfold.nn import summarize
from support.torch_helpers import distance, logits, native_calls, same_bits, tiny_model, token_ids

peft = pytest.importorskip("peft")


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for name, targets in (("one", ["q_proj", "v_proj", "embed_tokens"]), ("two", "all-linear")):
        config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        peft.get_peft_model(tiny_model(), config).save_pretrained(folder / name, save_embedding_layers=False)
    return folder


def life(model, adapters):
    """The logits after each step."""
    model = peft.PeftModel.from_pretrained(model, adapters / "one", "one")
    yield logits(model)
    model.load_adapter(adapters / "two", "two")
    model.set_adapter("two")
    yield logits(model)
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        yield logits(model)
    with model.disable_adapter():
        yield logits(model)
    model.merge_adapter()
    yield logits(model)
    model.unmerge_adapter()
    model.delete_adapter("two")
    model.set_adapter("one")
    yield logits(model)
    yield logits(model.merge_and_unload(safe_merge=True))


@pytest.mark.parametrize("exact", [False, True])
def test_load_switch_rescale_merge_and_remove(adapters, device, exact):
    plain, packed = tiny_model(device=device), bitfold.compress(tiny_model(device=device), exact=exact)
    steps = list(zip(life(packed, adapters), life(plain, adapters), strict=True))
    assert all(same_bits(y, expected) if exact else distance(y, expected) < 0.03 for y, expected in steps)
    assert distance(steps[0][0], steps[1][0]) > 0.2
    assert all(same_bits(value, plain.state_dict()[name]) for name, value in packed.state_dict().items())
    with native_calls() as calls:
        logits(packed)
    assert summarize(packed).share_packed > 0.99 and calls["product"] == (0 if exact else 9)


def test_compress_after_adding_adapters(adapters):
    model = peft.PeftModel.from_pretrained(tiny_model(), adapters / "two")
    expected = logits(model)
    with native_calls() as calls:
        assert distance(logits(bitfold.compress(model)), expected) < 0.03
    assert calls["product"] == 9
    with pytest.raises(bitfold.BitfoldError, match="merge_and_unload"):
        bitfold.save_pretrained(model, adapters / "unused")


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training(adapters, device, checkpointing):
    gradients, ids = [], token_ids(device)
    for base in (tiny_model(device=device), bitfold.compress(tiny_model(device=device))):
        model = peft.PeftModel.from_pretrained(base, adapters / "two", is_trainable=True).train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        with native_calls() as calls:
            loss = model(ids, labels=ids).loss
        loss.backward()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        gradients.append(torch.cat([parameter.grad.view(-1) for parameter in trained]))
    assert calls["product"] == 9 and not calls["unpack"]
    assert distance(*gradients) < 0.05
    torch.optim.SGD(trained, lr=0.05).step()
    assert model(ids, labels=ids).loss < loss


@pytest.mark.filterwarnings("error:Casting to")
@pytest.mark.parametrize("wrapped", [False, True])
def test_preparing_for_kbit_training_keeps_the_packs(adapters, device, wrapped):
    gradients, ids = [], token_ids(device)
    packed = bitfold.compress(tiny_model(device=device))
    peft.prepare_model_for_kbit_training(peft.PeftModel(packed, peft.LoraConfig()) if wrapped else packed)
    assert packed.is_gradient_checkpointing and not any(weight.requires_grad for weight in packed.parameters())
    assert summarize(packed).share_packed > 0.9 and not hasattr(type(packed), "hqq_quantized")
    plain = peft.prepare_model_for_kbit_training(tiny_model(device=device))
    assert plain.dtype == torch.float32
    if not wrapped:
        for base in (plain, packed):
            model = peft.PeftModel.from_pretrained(base, adapters / "two", is_trainable=True).train()
            model(ids, labels=ids).loss.backward()
            gradients.append(torch.cat([each.grad.view(-1) for each in model.parameters() if each.requires_grad]))
        assert distance(*gradients) < 0.05


def test_transformers_own_adapter_interface(adapters, tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    plain, packed = tiny_model(), bitfold.from_pretrained(tmp_path / "base", "cpu")
    for model in (plain, packed):
        model.load_adapter(str(adapters / "two"))
    assert distance(logits(packed), logits(plain)) < 0.03 < distance(logits(packed), logits(tiny_model()))
    packed.save_pretrained(tmp_path / "adapter")
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


@pytest.mark.skipif(not hasattr(peft, "GloraConfig"), reason="this PEFT has no GLoRA")
def test_glora_takes_packed_layers():
    found = []
    for model in (tiny_model(), bitfold.compress(tiny_model())):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.GloraConfig(r=4, target_modules=["q_proj", "v_proj"]))
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            torch.nn.init.normal_(parameter, std=0.05)
        found.append((logits(model), logits(model.merge_and_unload())))
    assert all(distance(y, expected) < 0.03 for expected, y in zip(*found, strict=True))
    assert distance(found[1][0], logits(tiny_model())) > 0.1 and summarize(model).packed_source_bytes


def test_accelerate_counts_the_bytes_held():
    from accelerate.utils import compute_module_sizes, modeling

    model = tiny_model()
    before = compute_module_sizes(model)[""]
    held = sum(tensor.nbytes for tensor in (*bitfold.compress(model).parameters(), *model.buffers()))
    assert compute_module_sizes(model)[""] == held < before
    assert dict(modeling.named_module_tensors(model.lm_head))["weight"] is model.lm_head.weight
