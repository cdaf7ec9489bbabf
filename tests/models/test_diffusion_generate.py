"""Dream's own entry point. These tests also run on transformers 4."""

from types import SimpleNamespace

import pytest
import torch

import d2f_ext
from tests.support import golden
from tests.support.hub_classes import hub_model

PROMPT = torch.tensor([[3, 52, 53]])


@pytest.fixture
def model():
    return d2f_ext.patch(hub_model("dream"))


@pytest.mark.parametrize("case", golden.cases_in("decode_dream"))
def test_gives_dreams_whole_output_and_history(case, model):
    prompt = torch.tensor([case["prompt_ids"]])
    expected = case["prompt_ids"] + case["output_ids"]
    assert model.diffusion_generate(prompt, **case["params"]).tolist() == [expected]
    config = SimpleNamespace(**case["params"], return_dict_in_generate=True)
    output = model.diffusion_generate(prompt, config, output_history=True)
    assert output.sequences.tolist() == [expected]
    unmasked = [int((state != golden.MASK).sum()) - prompt.shape[1] for state in output.history]
    assert unmasked == torch.tensor([len(made) for made in case["commits"]]).cumsum(0).tolist()


def test_defaults_are_dreams_and_idle_steps_are_not_run(model):
    calls = []
    model.model.embed_tokens.register_forward_hook(lambda *_: calls.append(1))
    output = model.diffusion_generate(PROMPT)
    assert output.shape == (1, 23)
    assert golden.MASK not in output
    assert len(calls) <= 20


def test_several_sequences_per_prompt(model):
    batch = golden.padded([[3, 52, 53], [4, 20]])
    output = model.diffusion_generate(
        batch["input_ids"],
        attention_mask=batch["attention_mask"],
        max_length=35,
        temperature=1.5,
        alg="entropy",
        alg_temp=0.5,
        num_return_sequences=2,
    )
    assert output.shape == (4, 35)
    assert torch.equal(output[:, :3], batch["input_ids"].repeat_interleave(2, 0))
    assert not torch.equal(output[0], output[1])


def test_uses_the_patched_decoder_unless_dreams_settings_are_given():
    model = d2f_ext.patch(hub_model("dream", adapter=True), decoder=d2f_ext.D2F(8))
    settings = {"max_new_tokens": 64, "return_dict_in_generate": True}
    expected = model.generate(PROMPT, **settings)
    output = model.diffusion_generate(PROMPT, output_history=True, **settings)
    assert len(output.history) == expected.forwards
    assert output.sequences[0].tolist() == (expected.sequences[0].tolist() + [golden.EOS] * 64)[:67]
    assert (
        len(model.diffusion_generate(PROMPT, output_history=True, steps=5, **settings).history) == 5
    )


def test_hooks_and_infilling_go_to_dreams_own_loop(model):
    hook = {"generation_logits_hook_func": lambda step, x, logits: logits}
    assert model.diffusion_generate(PROMPT, **hook) == "Dream's own loop"
    assert model.diffusion_generate(torch.tensor([[52, golden.MASK, 54]])) == "Dream's own loop"
    with pytest.raises(ValueError, match="generation_logits_hook_func"):
        model.diffusion_generate(PROMPT, decoder=d2f_ext.D2F(), **hook)
