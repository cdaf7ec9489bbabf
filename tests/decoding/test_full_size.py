"""D2F at the published shapes, with random weights."""

import pytest
import torch

import d2f_ext
from benchmarks.schedule import ScheduledD2F
from benchmarks.shapes import random_model
from tests.support import golden
from tests.support.accuracy import assert_within_twice_pytorch

FULL_SIZE = [pytest.mark.gpu, pytest.mark.full_size]


@pytest.mark.parametrize(
    ("backend", "shape", "prompt_len"),
    [
        pytest.param("shim-forward-hopper", "tiny", 50, marks=pytest.mark.shim),
        pytest.param("gpu", "dream-7b", 1024, marks=FULL_SIZE),
        pytest.param("gpu", "llada-8b", 1024, marks=FULL_SIZE),
    ],
)
@torch.no_grad()
def test_d2f_generation(shape, prompt_len, device):
    if device.type == "cuda" and torch.cuda.mem_get_info()[1] < 38e9:
        pytest.skip("the float32 reference needs 40 GB")
    model, logits = random_model(shape, device, torch.bfloat16), []
    mask_id, shifted = model.config.mask_token_id, model.config.model_type == "Dream"
    prompt = torch.randint(mask_id, (1, prompt_len), device=device)
    weights = torch.cuda.memory_allocated()
    d2f_ext.patch(model)
    assert torch.cuda.memory_allocated() <= 1.02 * weights

    with model.lm_head.register_forward_hook(lambda module, x, y: logits.append(y[0])):
        output = model.generate(
            prompt,
            decoder=ScheduledD2F(),
            max_new_tokens=64,
            eos_token_id=[],
            return_dict_in_generate=True,
        )
    assert output.forwards == 16
    assert mask_id not in output.sequences

    # The second step is the first that reads the cache and replays a graph.
    state = torch.nn.functional.pad(prompt, (0, 64), value=mask_id)
    for position, token in output.commits[0][0]:
        state[0, prompt_len + position] = token
    rows = (state[0] == mask_id).nonzero()[:, 0] - int(shifted)

    def uncached():
        mask = golden.block_mask(state.shape[1], prompt_len, 32, model.dtype).to(device)
        return model(input_ids=state, attention_mask=mask).logits[0, rows]

    d2f_ext.unpatch(model)
    plain = uncached()
    model.float()  # float64 would not fit
    assert_within_twice_pytorch(logits[1], plain, uncached().double())
