"""The published decoders' tokens and commits, step by step."""

import pytest
import torch

from tests.support import golden
from tests.support.backends import GPU, SHIM, on, on_real_devices

each_case = pytest.mark.parametrize("case", golden.DECODING_CASES)


@on(["cpu", "reference"], SHIM, GPU)
@each_case
def test_alone(case, device):
    model = golden.shared(*golden.names_of(case), device=device)
    prompt = torch.tensor([case["prompt_ids"]], device=device)
    output = model.generate(prompt, return_dict_in_generate=True, **golden.generate_arguments(case))
    golden.assert_matches(case, output, prompt.shape[1])
    assert output.sequences[0].tolist() == case["prompt_ids"] + golden.up_to_eos(case["output_ids"])
    assert output.forwards == len(output.commits[0])


@on_real_devices
@pytest.mark.parametrize("side", ["left", "right"])
@each_case
def test_inside_a_padded_batch(case, side, device):
    model = golden.shared(*golden.names_of(case), device=device)
    batch = golden.padded([golden.ring_prompt(44), case["prompt_ids"], golden.ring_prompt(3)], side)
    output = model.generate(
        **batch, return_dict_in_generate=True, **golden.generate_arguments(case)
    )
    golden.assert_matches(case, output, 44, row=1)
    assert torch.equal(output.sequences[:, :44], batch["input_ids"])
    assert output.forwards == max(map(len, output.commits))


@pytest.mark.parametrize("case", golden.LOGIT_CASES)
def test_logits(case):
    logits = golden.logits_of(golden.shared(*golden.names_of(case)), case)
    torch.testing.assert_close(logits, golden.golden_logits(case), rtol=0, atol=2e-5)
