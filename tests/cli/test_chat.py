"""What a chat sends to its model, and the KV cache that it keeps."""

import subprocess
import sys

import pytest
import torch
import transformers

import bitfold
from bitfold.cli.chat import commands, generator
from bitfold.cli.chat.generator import RESUMES_RECURRENCE, Generator
from bitfold.cli.chat.settings import Settings
from bitfold.cli.chat.template import Message, Prompt, Template
from bitfold.cli.chat.wrapping import Wrapper
from support.chats import pipe_in
from support.checkpoints import cli, word_tokenizer, write_llama

TURNS = (
    "{% for m in messages %}{{ {'system': 'w99', 'user': 'w100'}.get(m.role, 'w101') }} {{ m.content }} {% endfor %}"
)
TEMPLATE = TURNS + "{% if add_generation_prompt %}w101{% if enable_thinking is false %} w102{% endif %}{% endif %}"
ASKED = [Message("user", "w1")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model"), chat_template=TEMPLATE)


@pytest.fixture
def chat(model, monkeypatch):
    def run(script, *options):
        pipe_in(monkeypatch, script)
        return cli("run", model, "--json", "--max-new-tokens", 4, *options)

    return run


@pytest.mark.parametrize("cache", ["bf16", "packed"])
def test_a_turn_reads_only_what_is_new(chat, device, cache):
    turns = chat("w1 w2 w3\nw4\n/system w5\nw6\n", "--kv-cache", cache, "--device", device).json()["turns"]
    assert [(turn["prompt_tokens"], turn["cached_tokens"]) for turn in turns] == [(5, 0), (12, 8), (21, 0)]


def test_commands_never_reach_the_model(chat):
    script = '/hepl\n/set top-p 2\n/set colour red\n/help\n/show\n"""/bye\nw1\n\nw2"""\n/usr/bin w3\n/BYE\nw4\n'
    result = chat(script)
    assert [turn["prompt"] for turn in result.json()["turns"]] == ["/bye\nw1\n\nw2", "/usr/bin w3"]
    for words in ("Did you mean /help?", "top-p must be", "Cannot set 'colour red'", "/system TEXT", "likeliest"):
        assert words in result.err
    chat('"""w1\n').refused('"""')


def test_flags_and_commands_set_the_same_things(chat):
    flags = "--system", "w5 w6", "--no-think", "--temperature", 2, "--top-p", 0.9, "--top-k", 40, "--seed"
    script = '/set system """w5\nw6"""\n/set nothink\n/set temperature 2\n/set parameter top_p 0.9\n/set top-k 40\n'
    (flagged,) = chat("w1\n", *flags, 7).json()["turns"]
    same, other = chat(f"{script}/set seed 7\nw1\n/clear\n/set seed 8\nw1\n").json()["turns"]
    assert flagged["prompt_tokens"] == same["prompt_tokens"] == 7
    assert flagged["text"] == same["text"] != other["text"]


def test_top_k_and_top_p_narrow_the_choice(chat):
    script = "w1\n/clear\n/set temperature 5\n/set top-k 1\nw1\n/clear\n/set top-k 0\nw1\n/clear\n/set top-p 1e-6\nw1\n"
    greedy, top_k, free, top_p = (
        turn["text"] for turn in chat(script, "--seed", 0, "--temperature", 0).json()["turns"]
    )
    assert greedy == top_k == top_p != free


@pytest.mark.parametrize("flag", ["--top-p 0", "--top-p nan", "--top-k -1", "--seed -1", "--temperature inf"])
def test_bad_settings_are_refused_before_loading(flag):
    cli("run", "no-such-model", *flag.split()).refused(flag.split()[0][2:], "must be")


@pytest.mark.parametrize(
    ("template", "sent"),
    [
        (TURNS, "w99 w5 w100 w1"),
        ("{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}" + TURNS, "w100 w5 w1"),
        ("{% for m in messages if m.role == 'user' %}w100 {{ m.content }}{% endfor %}", "w100 w5 w1"),
        (None, "w5 w1"),
        (
            "{% for m in messages %}w100 {% for part in m.content %}{{ part.text }} {% endfor %}{% endfor %}",
            "w100 w5 w100 w1",
        ),
    ],
)
def test_every_model_is_given_the_system_message(template, sent):
    tokenizer = word_tokenizer(chat_template=template)
    assert tokenizer.decode(Template(tokenizer).encode(ASKED, Settings(1, system="w5")).ids) == sent
    assert not Template(tokenizer).can_switch_thinking


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("prompt", "reply", "kept"),
    [
        ("w1", "<think> w2 </think> w3 </s>", "w3"),
        ("w1 <think>", "w2 </think> w3", "w3"),
        ("w1", "<think> w2 w3", ""),
        ("w1", "[THINK] w2 [/THINK] w3", "w3"),
        ("w1 <think> </think>", "w2 w3", "w2 w3"),
    ],
)
def test_thoughts_are_left_out_of_the_history(special, prompt, reply, kept):
    tokenizer = word_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "[THINK]", "[/THINK]"], special_tokens=special)
    assert Template(tokenizer).without_thoughts(tokenizer.encode(prompt), tokenizer.encode(reply)) == kept


def test_a_thought_is_not_sent_again(chat, monkeypatch):
    monkeypatch.setattr("bitfold.cli.chat.template._THOUGHTS", {"w101": "never closed"})
    first, second = chat("w1\nw2\n").json()["turns"]
    assert (first["new_tokens"], second["prompt_tokens"], second["cached_tokens"]) == (4, 6, 3)


def test_lines_break_between_words():
    wrap = Wrapper(11)
    assert wrap("one two th") + wrap("ree four five\nx") == "one two th\x1b[2D\x1b[K\nthree four\nfive\nx"
    assert Wrapper(11)("你好你好你好") == "你好你好你\n好"


def test_what_counts_as_a_command():
    assert all(map(commands.is_command, ["/", "/x", " /set a\nb", "/héllo!", "/?"]))
    assert not any(
        map(commands.is_command, ["a /b", "/etc/hosts is gone", "/* C */", "// C++", "/cat.png what is it?"])
    )


SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "vocab_size": 128, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
DELTA = {"head_dim": 16, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
EXPERTS |= {"shared_expert_intermediate_size": 16}
KEEPERS = {
    "llama": {},
    "gemma2": {"sliding_window": 8, "head_dim": 16},
    "gemma4_text": {"sliding_window": 8, "head_dim": 16, "global_head_dim": 32, "num_kv_shared_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "vocab_size_per_layer_input": 128},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"] * 2, "num_local_experts": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS,
    "qwen3_next": DELTA | EXPERTS,
}
OTHERS = {"jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False}}


def assert_turns_match(model, packed_cache, tolerance):
    """Runs turns that extend the last reply, drop it, or differ early. Gives the tokens that each reused."""
    seen, reused, turns = [], [], Generator(model, packed_cache, exact=False)
    record = transformers.LogitsProcessorList([lambda ids, scores: seen.append((ids[0].tolist(), scores)) or scores])
    prompt = list(range(10, 30))
    for turn, change in enumerate(("extend", "drop", "drop", "edit", "edit")):
        seen.clear()
        turns.generate(Prompt(prompt), len(prompt) - 2, max_new_tokens=3, do_sample=False, logits_processor=record)
        reused.append(turns.reused)
        for ids, scores in seen:
            with torch.no_grad():
                expected = model(torch.tensor([ids], device=model.device), use_cache=False).logits[:, -1].float()
            assert (scores - expected).abs().max() <= tolerance * expected.abs().max()
        start = {"extend": seen[-1][0], "drop": prompt[:-2], "edit": prompt[:5]}[change]
        prompt = [*start, *range(40 + 6 * turn, 46 + 6 * turn)]
    return reused


@pytest.mark.parametrize("kind", KEEPERS | OTHERS)
def test_a_kept_cache_gives_the_logits_of_reading_everything(kind):
    assert set(RESUMES_RECURRENCE) <= set(KEEPERS)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **(KEEPERS | OTHERS)[kind], eos_token_id=None)
    reused = assert_turns_match(transformers.AutoModelForCausalLM.from_config(config).eval(), False, 1e-3)
    assert reused == ([0] * 5 if kind in OTHERS else [0, 22, 26, 30, 5 if kind == "llama" else 0])


@pytest.mark.parametrize("packed_cache", [False, True])
@pytest.mark.parametrize("window", [None, 8])
def test_so_does_bitfolds_decode_loop(device, calls, packed_cache, window):
    torch.manual_seed(0)
    sizes = SIZES | {"hidden_size": 256, "num_hidden_layers": 2, "initializer_range": 0.05, "eos_token_id": None}
    model = transformers.MistralForCausalLM(transformers.MistralConfig(**sizes, sliding_window=window))
    model = bitfold.compress(model.bfloat16().eval().to(device))
    assert assert_turns_match(model, packed_cache, 0.06) == [0, 22, 26, 30, 0 if window else 5]
    assert calls["step"]


def tiny(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings, eos_token_id=None)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_next"])
def test_a_long_message_is_read_in_chunks_wherever_it_would_need_a_mask(kind, monkeypatch):
    monkeypatch.setattr(generator, "_MASK_ELEMENTS", 0)
    monkeypatch.setattr(generator, "_LEAST_CHUNK", 3)
    model, read = tiny(kind, **KEEPERS[kind]), []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: read.extend(map(len, kwargs.get("input_ids", ()))), with_kwargs=True
    )
    assert assert_turns_match(model, False, 1e-3)[:4] == [0, 22, 26, 30]
    long = [count for count in read if count > 3]
    assert long == {"llama": [20], "gemma2": [], "qwen3_next": [18, 9]}[kind]


def test_a_model_may_swap_the_cache_for_its_own():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
    model = tiny("phi3", original_max_position_embeddings=24, max_position_embeddings=96, rope_parameters=rope)
    assert assert_turns_match(model, True, 1e-3) == [0, 0, 26, 30, 0]


@pytest.mark.parametrize("kind", ["minimax", "openai-gpt"])
def test_a_model_that_cannot_take_a_packed_cache_goes_without(kind):
    assert assert_turns_match(tiny(kind), True, 1e-3) == [0] * 5


def test_exact_mode_reads_each_conversation_whole(chat):
    assert [turn["cached_tokens"] for turn in chat("w1 w2\nw3\n", "--exact").json()["turns"]] == [0, 0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_piped_text_is_read_as_it_was_saved(chat, encoding, newline):
    script = '/system Be brief\nCafé?\n"""w1\nw2"""'.replace("\n", newline).encode(encoding)
    assert [turn["prompt"] for turn in chat(script).json()["turns"]] == ["Café?", "w1\nw2"]
    assert chat(f"Un café{newline}noir".encode(encoding), "-p", "-").json()["prompt"] == "Un café\nnoir"


def test_piped_bytes_that_are_not_text_are_refused(chat):
    chat(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "-p", "-").refused("not text", "--image")


def test_a_huge_prompt_is_refused_from_its_start(chat, monkeypatch):
    lengths, tokens = [], Template._tokens
    monkeypatch.setattr(Template, "_tokens", lambda *args: lengths.append(len(args[1])) or tokens(*args))
    text = "w1 w2\n" * 400_000
    chat(text, "-p", "-").refused("context of 64")
    chat(f'"""{text}"""').refused("context of 64")
    assert sum(lengths) < len(text) / 10


@pytest.mark.slow
def test_a_program_can_wait_for_each_answer_before_it_writes_more(model):
    command = [sys.executable, "-m", "bitfold", "run", model, "--max-new-tokens", "2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for message in ("w1", "w2"):
            print(message, file=process.stdin, flush=True)
            assert len(process.stdout.readline().split()) == 2
