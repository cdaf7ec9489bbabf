import json
import shutil

import pytest
import transformers
from PIL import ExifTags, Image

from d2f_ext.prompts import Prompter, open_image
from tests.cli.running import DREAM, error_of, results_of


def text_for(capsys, vl, *images, prompt="what"):
    return results_of(capsys, prompt, *vl, *(f"--image={path}" for path in images))[0]["text"]


def test_each_image_and_their_order_count(vl, pictures, capsys):
    a, b = pictures
    assert len({text_for(capsys, vl, *images) for images in [(), (a,), (a, b), (b, a)]}) == 4


def test_a_stock_model_gives_transformers_greedy_text(vl_folder, pictures, capsys):
    model = transformers.Qwen2_5_VLForConditionalGeneration.from_pretrained(vl_folder)
    prompter = Prompter(transformers.PreTrainedTokenizerFast.from_pretrained(vl_folder), model)
    prompt = prompter.encode("what", [open_image(pictures[0])])
    answer = model.generate(**prompter.batch([prompt]), max_new_tokens=12)[0, len(prompt.ids) :]
    options = "--model", vl_folder, "--max-new-tokens=12", "--image", pictures[0]
    [result] = results_of(capsys, "what", *options)
    assert result["text"] == prompter.tokenizer.decode(answer, skip_special_tokens=True)
    assert result["tokens"] == result["forwards"] == len(answer)


def test_a_stock_models_rows_end_and_sample_on_their_own(vl_folder, tmp_path, capsys):
    folder = shutil.copytree(vl_folder, tmp_path / "model")
    options, prompts = ("--model", folder, "--max-new-tokens=12"), ["what", "why so", "how"]
    letter = results_of(capsys, prompts[0], *options)[0]["text"][1]
    stop = transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(letter)
    transformers.GenerationConfig(eos_token_id=stop, do_sample=True, top_k=1).save_pretrained(
        folder
    )
    (file := tmp_path / "prompts.txt").write_text("\n".join(prompts))
    alone = [results_of(capsys, prompt, *options)[0]["text"] for prompt in prompts]
    assert len(set(map(len, alone))) > 1
    assert [x["text"] for x in results_of(capsys, *options, "--prompts", file)] == alone
    sampled = results_of(capsys, *options, "--prompts", file, "--temperature=5", "--seed=0")
    assert [x["text"] for x in sampled] != alone


def test_a_stock_model_refuses_decoder_options(vl_folder, capsys):
    error = error_of(capsys, "what", "--model", vl_folder, "--block-size=4")
    assert "--block-size does not apply to an autoregressive model" in error


@pytest.mark.parametrize("kind", ["grey", "alpha", "rotated"])
def test_ordinary_images_read_as_a_viewer_shows_them(kind, vl, pictures, tmp_path, capsys):
    shown, exif = open_image(pictures[0]), Image.Exif()
    if kind == "grey":
        stored = shown.convert("L")
        shown = stored.convert("RGB")
    elif kind == "alpha":
        stored = shown.convert("RGBA")
        stored.paste((0, 0, 0, 0), (0, 0, 56, 56))
        shown.paste("white", (0, 0, 56, 56))
    else:
        stored, exif[ExifTags.Base.Orientation] = shown.rotate(90, expand=True), 6
    stored.save(tmp_path / "stored.png", exif=exif)
    shown.save(tmp_path / "shown.png")
    expected = text_for(capsys, vl, tmp_path / "shown.png")
    assert text_for(capsys, vl, tmp_path / "stored.png") == expected


def test_a_file_mixes_images_and_text_however_they_are_given(vl, pictures, tmp_path, capsys):
    a, b = pictures
    text, placeholder = {"type": "text", "text": "what"}, {"type": "image"}
    records = [
        {"prompt": "what", "images": ["a.png", "b.png"]},
        {"prompt": "what", "images": None},
        {"prompt": "what", "image": str(a)},
        {"prompt": "<|vision_start|><|image_pad|><|vision_end|>what", "image": "a.png"},
        {"messages": [{"role": "user", "content": "what"}], "images": ["a.png"]},
        {"messages": [{"role": "user", "content": [placeholder, text]}], "images": ["a.png"]},
        {"messages": [{"role": "user", "content": [placeholder | {"path": "a.png"}, text]}]},
    ]
    (file := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    expected = [text_for(capsys, vl, a, b), text_for(capsys, vl), *[text_for(capsys, vl, a)] * 5]
    results = results_of(capsys, *vl, "--prompts", file, "--batch-size=3")
    assert [result["text"] for result in results] == expected


@pytest.mark.parametrize("kept_bytes", [None, 0, 200])
def test_an_unreadable_image_is_named_early(kept_bytes, pictures, tmp_path, no_loading, capsys):
    broken = tmp_path / "broken.png"
    if kept_bytes is not None:
        broken.write_bytes(pictures[0].read_bytes()[:kept_bytes])
    assert f"cannot read the image {broken}" in error_of(capsys, "a", *DREAM, "--image", broken)


def test_a_sliver_of_an_image_is_named_early(tmp_path, no_loading, capsys):
    Image.new("L", (1, 201)).save(path := tmp_path / "sliver.png")
    assert f"{path} has one side over" in error_of(capsys, "a", *DREAM, "--image", path)


def test_stray_image_tokens_fail_early(pictures, no_loading, capsys):
    error = error_of(capsys, "<|image_pad|>" * 2, *DREAM, "--image", pictures[0])
    assert "2 image tokens for 1 images" in error


def test_a_text_model_refuses_images_early(pictures, no_loading, capsys):
    assert "takes no images" in error_of(capsys, "a", *DREAM, "--image", pictures[0])
