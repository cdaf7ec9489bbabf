"""The harness's `d2f` model."""

import dataclasses
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import lm_eval.models  # noqa: F401 (the harness lists its own models only if none is registered)
import torch
from accelerate import PartialState
from accelerate.utils import gather, gather_object
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from tqdm.auto import tqdm

from d2f_ext.checks import check_integer
from d2f_ext.decoding.arguments import DEFAULT_BATCH_SIZE
from d2f_ext.evaluation.encoding import Encoder, Pair
from d2f_ext.evaluation.likelihood import log_likelihoods
from d2f_ext.evaluation.settings import load_from_settings
from d2f_ext.evaluation.stops import Until
from d2f_ext.evaluation.throughput import Usage, describe, throughput
from d2f_ext.patching import generate_of
from d2f_ext.prompts import Encoded, Prompter

# The length at which Dream's authors evaluate it, though its config allows 131072.
ROLLING_WINDOW = 2048
# Requests are encoded this many batches ahead. Pixels take megabytes for each image.
TEXT_QUEUE, IMAGE_QUEUE = 32, 2
# Processes meet only once they have answered all their requests, which can be hours apart.
MEETING_TIMEOUT = timedelta(days=7)


@register_model("d2f")
class DiffusionLM(LM):
    """`pretrained` is a hub id, a folder, or a patched model together with its `tokenizer`."""

    def __init__(
        self,
        pretrained: Any,
        tokenizer: Any = None,
        *,
        decoder: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool = True,
        mc_samples: int = 128,
        check_greedy: bool = True,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        device: str | None = None,
        trust_remote_code: bool = False,  # the harness passes it on; no remote code ever runs
        **settings: Any,
    ) -> None:
        super().__init__()
        if str(batch_size).startswith("auto"):
            batch_size = max_batch_size or DEFAULT_BATCH_SIZE
        self.batch_size = int(batch_size)
        check_integer("batch_size", self.batch_size, 1)
        check_integer("max_gen_toks", max_gen_toks, 1)
        check_integer("mc_samples", mc_samples, 1)
        if max_length is not None:
            check_integer("max_length", max_length, 2)
        self.max_gen_toks, self.mc_samples = max_gen_toks, mc_samples
        self.check_greedy = check_greedy

        # The harness says cuda:0 when no device was asked for, even on a machine without one.
        on_cpu = device == "cpu" or (device in (None, "cuda:0") and not torch.cuda.is_available())
        place: Any = "cpu" if on_cpu else device
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            self._processes = PartialState(cpu=on_cpu, timeout=MEETING_TIMEOUT)
            self._rank = self._processes.process_index
            self._world_size = self._processes.num_processes
            place = self._device = self._processes.device

        if isinstance(pretrained, str | os.PathLike) and tokenizer is None:
            pretrained, tokenizer = load_from_settings(str(pretrained), place, decoder, settings)
        elif (
            not isinstance(pretrained, torch.nn.Module) or tokenizer is None or decoder or settings
        ):
            raise ValueError(
                "pass either a checkpoint's name with its settings, or a patched model with its "
                "tokenizer"
            )
        if (generate := generate_of(pretrained)) is None:
            raise ValueError(
                f"{pretrained.name_or_path} is not a known diffusion model; if it is one, give its "
                "layout, starting with mask_token_id"
            )
        self.model, self.tokenizer, self.generate = pretrained, tokenizer, generate
        context = generate.engine.architecture.context
        self.max_length = min(max_length or context, context)
        self.window = min(max_length or ROLLING_WINDOW, context)
        self.prompter = Prompter(tokenizer, pretrained)
        self.encoder = Encoder(self.prompter, self.max_length, add_bos_token)
        self.MULTIMODAL = self.prompter.image_token_id is not None
        self.usage = Usage()
        self._usages = [self.usage]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        # The harness repeats an instance `repeats` times, and more to even out the processes.
        seen: Counter[int] = Counter()
        keys = []
        groups: dict[str, dict[tuple[int, int], Instance]] = defaultdict(dict)
        for request in requests:
            keys.append(key := (id(request), seen[id(request)] % (request.repeats or 1)))
            seen[id(request)] += 1
            groups[repr(sorted(request.args[1].items()))][key] = request
        texts: dict[tuple[int, int], str] = {}
        with self._progress(len(set(keys)), "Generating") as bar:
            for group in groups.values():
                queues = self._queues(list(group.values()))
                answers = [text for queue in queues for text in self._answer(queue, bar.update)]
                texts.update(zip(group, answers, strict=True))
        return [texts[key] for key in keys]

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        results = []
        with self._progress(len(requests), "Scoring") as bar:
            for queue in self._queues(requests):
                pairs = [self.encoder.pair(*request.args) for request in queue]
                scores = log_likelihoods(self.generate, pairs, self.mc_samples)
                greedy = self._are_greedy(pairs) if self.check_greedy else [False] * len(pairs)
                for request, result in zip(queue, zip(scores, greedy, strict=True), strict=True):
                    self.cache_hook.add_partial("loglikelihood", request.args, result)
                    results.append(result)
                bar.update(len(queue))
        return results

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        results = []
        with self._progress(len(requests), "Scoring") as bar:
            for request in requests:
                windows = self.encoder.windows(request.args[0], self.window)
                results.append(sum(log_likelihoods(self.generate, windows, self.mc_samples), 0.0))
                self.cache_hook.add_partial("loglikelihood_rolling", request.args, results[-1])
                bar.update()
        return results

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise ValueError(f"only the default chat template is supported, not {chat_template!r}")
        return self.tokenizer.get_chat_template() if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return gather(tensor) if self.world_size > 1 else tensor

    def gather_object(self, obj: Any, dst: int = 0) -> list[Any]:
        return gather_object([obj]) if self.world_size > 1 else [obj]

    def barrier(self) -> None:
        # Every process comes here, while one with only cached answers skips `generate_until`.
        self._usages = self.gather_object(self.usage)

    def get_model_info(self) -> dict[str, Any]:
        """The harness asks once, at the end and in the main process, and saves it in `config`."""
        if figures := throughput(self._usages):
            print(describe(figures), file=sys.stderr)
        return {
            "decoder": repr(self.generate.decoder),
            "layout": repr(self.generate.layout),
            "model_dtype": str(self.model.dtype),
            "throughput": figures,
        }

    def _answer(self, requests: Sequence[Instance], advance: Callable[[], object]) -> list[str]:
        """The requests share their generation arguments."""
        options = dict(normalize_gen_kwargs(requests[0].args[1], self.max_gen_toks))
        new_tokens, until = options.pop("max_gen_toks"), [x for x in options.pop("until") if x]
        prompts = [self.encoder.prompt(x.args[0], new_tokens, *x.args[2:]) for x in requests]
        if until:
            width, mask = max(len(x.ids) for x in prompts), self.generate.layout.mask_token_id
            options["stopping_criteria"] = [Until(until, self.tokenizer, width, mask)]
        texts = [""] * len(requests)

        def finish(row: int, answer: list[int]) -> None:
            text = self.tokenizer.decode(answer, skip_special_tokens=True)
            texts[row] = postprocess_generated_text(text, until, None)
            self.cache_hook.add_partial("generate_until", requests[row].args, texts[row])
            self.usage.tokens += len(answer)
            advance()

        start = time.perf_counter()
        output = self._decode(prompts, max_new_tokens=new_tokens, on_finish=finish, **options)
        self.usage.seconds += time.perf_counter() - start
        self.usage.forwards += sum(map(len, output.commits))
        return texts

    def _are_greedy(self, pairs: Sequence[Pair]) -> list[bool]:
        """Whether the decoder, given a continuation's length, writes that continuation."""
        decoder: Any = self.generate.decoder
        if getattr(decoder, "steps", None) is not None:  # they were chosen for another length
            decoder = dataclasses.replace(decoder, steps=None)
        greedy, lengths = [True] * len(pairs), defaultdict(list)
        for index, pair in enumerate(pairs):
            if pair.continuation:
                lengths[len(pair.continuation)].append(index)
        for length, indices in lengths.items():
            contexts = [pairs[index].context for index in indices]
            output = self._decode(contexts, decoder=decoder, max_new_tokens=length, eos_token_id=[])
            for index, row in zip(indices, output.sequences[:, -length:].tolist(), strict=True):
                greedy[index] = row == pairs[index].continuation
        return greedy

    def _decode(self, prompts: Sequence[Encoded], **options: Any) -> Any:
        return self.model.generate(
            **self.prompter.batch(prompts),
            max_batch_size=self.batch_size,
            progress=False,
            return_dict_in_generate=True,
            **options,
        )

    def _queues(self, requests: Sequence[Instance]) -> Iterator[Sequence[Instance]]:
        has_images = any(len(request.args) > 2 for request in requests)
        size = self.batch_size * (IMAGE_QUEUE if has_images else TEXT_QUEUE)
        return (requests[begin : begin + size] for begin in range(0, len(requests), size))

    def _progress(self, total: int, label: str) -> tqdm:
        return tqdm(total=total, desc=label, unit="request", disable=self.rank != 0)
