"""Images in `bitfold run`: by --image, and by their paths in a chat."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from bitfold.cli.chat import generator
from bitfold.cli.chat.conversation import Chat
from bitfold.cli.chat.images import open_image, split_paths
from bitfold.cli.chat.settings import Settings
from bitfold.cli.chat.template import Template
from support.chats import pipe_in
from support.checkpoints import cli, word_tokenizer, write_llama

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEMPLATE = (
    "{% for m in messages %}{{ 'w100' if m.role == 'user' else 'w101' }} {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}w101"
)
TEXT = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my images")
    for colour in ("red", "blue"):
        image = Image.new("RGB", (256, 256), "white")
        ImageDraw.Draw(image).ellipse((40, 40, 216, 216), fill=colour)
        image.save(folder / f"{colour}.png")
    return folder


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder, tokenizer = (
        tmp_path_factory.mktemp("llava"),
        word_tokenizer(extra_special_tokens={"image_token": "<image>"}),
    )
    pixels = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    settings = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(pixels, tokenizer, 16, chat_template=TEMPLATE, **settings).save_pretrained(folder)
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=32, patch_size=16, **TEXT),
        text_config=transformers.LlamaConfig(vocab_size=257, initializer_range=0.2, eos_token_id=None, **TEXT),
        image_token_index=256,
        vision_feature_layer=-1,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).bfloat16().save_pretrained(folder)
    return folder


def hosts_answer(folder, *turns):
    """What transformers says to the turns, each a text or a text and an image, from the bf16 model."""
    processor, messages = transformers.AutoProcessor.from_pretrained(folder), []
    for number, (text, *files) in enumerate(turns):
        parts = [*({"type": "image", "path": str(file)} for file in files), {"type": "text", "text": text}]
        messages.append({"role": "assistant" if number % 2 else "user", "content": parts})
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(messages, **options).to(torch.bfloat16)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    new = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(new, skip_special_tokens=True)


EXACT = "--exact", "--device", "cpu", "--max-new-tokens", 6, "--json"


def test_the_answer_is_transformers_own(llava, images):
    answers = []
    for files in ([], [images / "red.png"], [images / "blue.png"], [images / "blue.png", images / "red.png"]):
        answers.append(cli("run", llava, "-p", "w1", *(f"--image={file}" for file in files), *EXACT).json()["text"])
        assert answers[-1] == hosts_answer(llava, ["w1", *files])
    assert len(set(answers)) == 4


def test_a_chat_takes_paths_and_remembers_their_images(llava, images, monkeypatch):
    red, blue = images / "red.png", images / "blue.png"
    pipe_in(monkeypatch, f"w1\nw2 '{blue}' w3\nw4 ./gone.png\n")
    result = cli("run", llava, "--image", red, *EXACT)
    first, second, third = result.json()["turns"]
    assert second["text"] == hosts_answer(llava, ["w1", red], [first["text"]], ["w2 w3", blue])
    assert third["prompt"] == "w4 ./gone.png" and third["prompt_tokens"] > second["prompt_tokens"]
    assert f"Added the image {blue}" in result.err and "no file ./gone.png" in result.err


def test_cached_images_are_not_read_again_and_give_the_same_answers(llava, images):
    model = transformers.AutoModelForImageTextToText.from_pretrained(llava, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(llava)
    red, blue = ([open_image(images / f"{colour}.png")] for colour in ("red", "blue"))

    def replies(exact):
        template = Template(processor.tokenizer, processor)
        chat = Chat(model, template, Settings(6), generator.Generator(model, False, exact), None)
        return [chat.answer("w1", shown, None) for shown in ([], red, [], blue, [])]

    kept, whole = replies(False), replies(True)
    assert [reply.text for reply in kept] == [reply.text for reply in whole]
    assert [reply.cached_tokens > 0 for reply in kept] == [False, False, True, False, True]


def test_paths_as_terminals_paste_them(images, monkeypatch):
    red = images / "red.png"
    monkeypatch.setenv("HOME", str(images))
    escaped = str(red).replace(" ", "\\ ")
    for typed in (red, f"'{red}'", f'"{red}"', escaped, red.as_uri(), "~/red.png"):
        assert split_paths(f"What is in {typed} here?") == ("What is in here?", [str(red)], [])
        assert split_paths(f"{typed}?")[1] == [str(red)]
    for message in ("Rename logo.png\nto a.jpg.", f"{red}.txt"):
        assert split_paths(message) == (message, [], [])


def test_an_image_is_shown_as_a_viewer_shows_it(tmp_path):
    upright = Image.Exif()
    upright[0x0112] = 6
    Image.new("CMYK", (4, 2)).save(tmp_path / "turned.jpg", exif=upright)
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert open_image(tmp_path / "turned.jpg").size == (2, 4)
    assert open_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
    assert open_image(tmp_path / "deep.png").getpixel((0, 0)) == (100, 100, 100)


def test_refusals(llava, images, tmp_path, monkeypatch):
    (tmp_path / "cut.png").write_bytes((images / "red.png").read_bytes()[:200])
    (tmp_path / "text.png").write_text("<html>")
    for name, cause in (("gone", "No such file"), ("cut", "truncated"), ("text", "not an image")):
        cli("run", llava, "-p", "w1", "--image", tmp_path / f"{name}.png").refused(f"{name}.png", cause)
    blind = write_llama(tmp_path / "blind")
    cli("run", blind, "-p", "w1", "--image", images / "red.png").refused("not a vision model")
    pipe_in(monkeypatch, f"w1 {images / 'red.png'}\n")
    result = cli("run", blind, *EXACT)
    assert result.json()["turns"][0]["prompt"].endswith("red.png") and "sent as text" in result.err


@pytest.mark.slow
@pytest.mark.hub
def test_smolvlm_names_what_it_is_shown(images, tmp_path, monkeypatch):
    strip = Image.new("RGB", (1024, 256), "white")  # which its processor cuts into 5 tiles, and a square into 17
    strip.paste(open_image(images / "blue.png"), (256, 0))
    strip.save(tmp_path / "strip.png")
    pipe_in(monkeypatch, "What color is the circle?\nWhat color is the background?\n")
    result = cli("run", SMOLVLM, "--image", tmp_path / "strip.png", "--max-new-tokens", 12, "--json")
    first, second = result.json()["turns"]
    assert "blue" in first["text"].lower() and "white" in second["text"].lower()
    assert second["cached_tokens"] >= first["prompt_tokens"] - 1
