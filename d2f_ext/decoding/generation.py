"""The `generate` of a patched model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers.utils import ModelOutput

from d2f_ext.checks import check_integer
from d2f_ext.decoding import arguments
from d2f_ext.decoding.decoder import Decoder
from d2f_ext.decoding.engine import Engine
from d2f_ext.decoding.request import Request
from d2f_ext.decoding.scheduler import Scheduler, slots_needed
from d2f_ext.decoding.step import StepRunner
from d2f_ext.models import guards
from d2f_ext.models.layout import Layout
from d2f_ext.ops.logits import draw_seed


@dataclass
class GenerateOutput(ModelOutput):
    """
    sequences: the input as given, then each answer with its stop token, padded to the longest.
    forwards: the model calls made for the whole batch.
    commits: per row and per forward of that row, (position in the answer, token).
    """

    sequences: Tensor
    forwards: int | None = None
    commits: list[list[list[tuple[int, int]]]] | None = None


def check_decoder(decoder: object) -> None:
    if not isinstance(decoder, Decoder):
        raise TypeError(f"decoder must be an instance such as d2f_ext.D2F(), got {decoder!r}")


@dataclass(repr=False, eq=False)
class Generate:
    """Stands in for `model.generate`. `layout` and `decoder` tell what the model was given."""

    engine: Engine
    layout: Layout
    decoder: Decoder

    def __call__(
        self,
        inputs: Tensor | None = None,
        *,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder: Decoder | None = None,
        max_new_tokens: int | None = None,
        max_length: int | None = None,
        min_new_tokens: int | None = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        generator: torch.Generator | None = None,
        eos_token_id: Any = None,
        pad_token_id: int | None = None,
        max_batch_size: int = 64,
        progress: bool | None = None,
        return_dict_in_generate: bool | None = None,
        **unsupported: Any,
    ) -> Tensor | GenerateOutput:
        arguments.reject_unsupported(unsupported)
        if inputs is None:
            inputs, input_ids = input_ids, None
        if inputs is None or input_ids is not None:
            raise ValueError("pass the prompts once, as the first argument or as input_ids")
        decoder = self.decoder if decoder is None else decoder
        check_decoder(decoder)
        check_integer("max_batch_size", max_batch_size, 1)
        check_integer("min_new_tokens", min_new_tokens or 0, 0)
        layout, model = self.layout, self.engine.model
        rule = decoder.rule(arguments.read_sampling(layout, do_sample, temperature, top_k, top_p))

        guards.reject_untranslated_adapters(model, self.engine.architecture)
        guards.reject_skipped_hooks(model, self.engine.architecture)

        with self.engine.session() as stack:
            stop_ids = arguments.read_stop_ids(model, layout, eos_token_id, stack.vocabulary)
            if pad_token_id is None:
                pad_token_id = arguments.configured(model, "pad_token_id")
            prompts = arguments.read_prompts(inputs, attention_mask, stack.vocabulary)
            new_tokens = arguments.read_length(
                model,
                max_new_tokens,
                max_length,
                inputs.shape[1],
                max(map(len, prompts)),
                stack.architecture.context,
            )
            requests = [
                Request(index, prompt, new_tokens, layout, stop_ids)
                for index, prompt in enumerate(prompts)
            ]
            random = rule.is_random or decoder.is_random()
            seed = int(draw_seed(torch.device("cpu"), generator)) if random else 0
            slots = [slots_needed(request, decoder) for request in requests]
            workspace = self.engine.workspace(stack, slots, max_batch_size, decoder.caches)
            runner = StepRunner(
                stack, *workspace, rule, decoder.guidance_weight(), seed, min_new_tokens or 0
            )
            scheduler = Scheduler(runner, decoder, max_batch_size)
            if progress or (progress is None and len(requests) > max_batch_size):
                # With `disable=None` the bar shows only on a terminal.
                with tqdm(
                    total=len(requests), unit="prompt", disable=False if progress else None
                ) as bar:
                    forwards = scheduler.run(requests, bar.update)
            else:
                forwards = scheduler.run(requests, lambda: None)

        answers = [request.answer for request in requests]
        width = max(map(len, answers))
        # An answer is short only if it ended in a stop token, which pads it if nothing else does.
        rows = [
            x + [x[-1] if pad_token_id is None else pad_token_id] * (width - len(x))
            for x in answers
        ]
        sequences = torch.cat([inputs.long(), torch.tensor(rows, device=inputs.device)], dim=1)
        if return_dict_in_generate:
            return GenerateOutput(sequences, forwards, [request.commits for request in requests])
        return sequences
