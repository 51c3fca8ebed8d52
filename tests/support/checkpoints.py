"""Small checkpoints on disk, and the command line run in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import save_file

from bitfold.checkpoint import numpy_packs
from bitfold.cli import main

INDEX = "model.safetensors.index.json"


def matrix(*shape, seed=0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.02).bfloat16()


def break_decoding(monkeypatch):
    """Flips a bit in whatever a stored pack decodes to."""
    decode = numpy_packs.Pack.decode

    def faulty(self, first, count):
        (out := decode(self, first, count))[-1] ^= 0x80
        return out

    monkeypatch.setattr(numpy_packs.Pack, "decode", faulty)


def same_bits(a, b):
    a, b = (t.unpack() if hasattr(t, "unpack") else t for t in (a, b))
    raw = [t.cpu().contiguous().view(-1).view(torch.uint8) if t.numel() else torch.empty(0) for t in (a, b)]
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(*raw)


def tensors():
    return {"a.weight": matrix(64, 256), "b.weight": matrix(96, 256, seed=1), "norm.weight": matrix(256, seed=2)}


def write_model(folder, weights=None, name="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights or tensors(), folder / name, {"format": "pt"})
    (folder / "config.json").write_text('{"model_type": "llama",   "architectures": ["LlamaForCausalLM"]}')
    (folder / "tokenizer.json").write_text('{"version": "1.0"}')
    return folder


def write_shards(folder, names=("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")):
    first, *rest = tensors().items()
    write_model(folder, dict([first]), names[0])
    write_model(folder, dict(rest), names[1])
    places = {first[0]: names[0]} | {name: names[1] for name, _ in rest}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def flip_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def word_tokenizer(**options):
    import tokenizers
    import transformers

    words = ["<s>", "</s>", "<unk>", *(f"w{number}" for number in range(253))]
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, model_max_length=16, **special, **options)


def write_llama(folder, **options):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, max_position_embeddings=64, eos_token_id=1, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    word_tokenizer(**options).save_pretrained(folder)
    return folder


@dataclass
class Result:
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, *words):
        """Checks for a failure with one message, which has all the words."""
        assert self.status != 0 and self.err.count("bitfold: ") == 1 and "BITFOLD_DEBUG" not in self.err, self.err
        assert "Traceback" not in self.err
        for word in words:
            assert str(word) in self.err


def cli(*arguments):
    with (
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as ended,
    ):
        main([str(argument) for argument in arguments])
    return Result(ended.value.code, out.getvalue(), err.getvalue())
