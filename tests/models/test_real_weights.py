import json
import shutil

import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import d2f_ext
from d2f_ext.models.tokenizers import end_of_turn_id, load_tokenizer
from tests.support.tiny import CAUSAL, ONE_BY_ONE

pytestmark = pytest.mark.download
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_smollm2_gives_transformers_greedy_text():
    tokenizer = AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    questions = ["Why is the sky blue?", "What is the capital of France?", "Write a haiku on rain."]
    inputs = tokenizer.apply_chat_template(
        [[{"role": "user", "content": question}] for question in questions],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
        return_dict=True,
    )
    expected = model.generate(**inputs, max_new_tokens=48, do_sample=False)
    d2f_ext.patch(model, layout=CAUSAL, decoder=ONE_BY_ONE)
    assert torch.equal(model.generate(**inputs, max_new_tokens=48), expected)
    assert end_of_turn_id(tokenizer) == tokenizer.convert_tokens_to_ids("<|im_end|>")


def test_a_tokenizer_in_dreams_layout_opens_without_its_remote_class(tmp_path):
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(hf_hub_download(SMOL, name), tmp_path)
    config = {
        "tokenizer_class": "DreamTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_dream.DreamTokenizer", None]},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    text = "Why is the sky blue?<|endoftext|>"
    assert load_tokenizer(str(tmp_path)).encode(text) == AutoTokenizer.from_pretrained(SMOL).encode(
        text
    )
