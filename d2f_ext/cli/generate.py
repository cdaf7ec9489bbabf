"""Answer a prompt, and report tokens per second and per forward."""

import argparse
import dataclasses
import json
import sys
import time
from typing import Any

import torch

import d2f_ext
from d2f_ext.cli.devices import usable_device
from d2f_ext.models.sources import checkpoint_name

DECODERS: dict[str, Any] = {"d2f": d2f_ext.D2F, "llada": d2f_ext.LLaDA, "dream": d2f_ext.Dream}
DECODER_OPTIONS = {
    "block_size": (int, "tokens per block"),
    "add_threshold": (float, "share of the last block that must be final to open another"),
    "activate_threshold": (float, "share of a block that must be final to activate the next"),
    "commit_threshold": (float, "confidence above which a token is committed"),
    "score": (str, "confidence, margin or entropy; for dream also random"),
    "steps": (int, "forwards for the whole answer"),
    "guidance": (float, "weight of classifier-free guidance"),
}


def fields_of(decoder: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(decoder)}


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt")
    parser.add_argument("--max-new-tokens", type=int, help="default: 256")
    parser.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="apply the chat template (default: if there is one, unless the model is a Base one)",
    )
    parser.add_argument("--json", action="store_true", help="print text, tokens, forwards, seconds")

    model = parser.add_argument_group("model")
    model.add_argument("--model", required=True, help="a hub id or a folder")
    model.add_argument("--adapter", help="a PEFT adapter: a hub id or a folder")
    model.add_argument("--dtype", choices=("bfloat16", "float16", "float32"))
    model.add_argument("--device", type=usable_device, help="default: the GPU, if there is one")

    layout = parser.add_argument_group("layout, for Llama and Qwen2 checkpoints")
    layout.add_argument("--mask-token-id", type=int)
    layout.add_argument("--shifted", action="store_true", help="row i - 1 predicts token i")
    layout.add_argument("--prompt-attention", choices=("bidirectional", "causal", "blocked"))

    decoding = parser.add_argument_group("decoder")
    decoding.add_argument(
        "--decoder", type=str.lower, choices=DECODERS, help="default: what the model is trained for"
    )
    for option, (kind, meaning) in DECODER_OPTIONS.items():
        users = ", ".join(name for name, cls in DECODERS.items() if option in fields_of(cls))
        decoding.add_argument(flag(option), type=kind, help=f"{meaning} ({users})")

    sampling = parser.add_argument_group("sampling, which is greedy without a temperature")
    sampling.add_argument("--temperature", type=float)
    sampling.add_argument("--top-k", type=int)
    sampling.add_argument("--top-p", type=float)
    sampling.add_argument("--seed", type=int)


def configure(decoder: Any, arguments: argparse.Namespace) -> Any:
    given = {k: v for k in DECODER_OPTIONS if (v := getattr(arguments, k)) is not None}
    for option in given.keys() - fields_of(decoder):
        raise ValueError(
            f"{flag(option)} does not apply to the {type(decoder).__name__} decoder; "
            "choose another with --decoder"
        )
    return dataclasses.replace(decoder, **given)


def read_layout(arguments: argparse.Namespace) -> d2f_ext.Layout | None:
    if arguments.mask_token_id is not None:
        prompt = arguments.prompt_attention or "bidirectional"
        return d2f_ext.Layout(arguments.mask_token_id, arguments.shifted, prompt)
    if arguments.shifted or arguments.prompt_attention:
        raise ValueError("--shifted and --prompt-attention need --mask-token-id")
    return None


def encode(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    if chat:
        turn = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        return tokenizer.encode(text, add_special_tokens=False)
    # The published evaluations begin plain prompts with BOS, which these tokenizers do not add.
    ids, bos = tokenizer.encode(prompt), tokenizer.bos_token_id
    return ids if bos is None or ids[:1] == [bos] else [bos, *ids]


def run(arguments: argparse.Namespace) -> int:
    if not arguments.prompt:
        raise ValueError("the prompt is empty")
    decoder = configure(DECODERS[arguments.decoder](), arguments) if arguments.decoder else None
    layout = read_layout(arguments)

    from transformers.utils import logging

    from d2f_ext.patching import generate_of

    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    model, tokenizer = d2f_ext.load(
        arguments.model,
        arguments.adapter,
        dtype=arguments.dtype,
        device=arguments.device,
        decoder=decoder,
        layout=layout,
    )
    decoder = configure(generate_of(model).decoder, arguments)
    print(f"decoder: {decoder}", file=sys.stderr)

    chat = arguments.chat
    if chat is None:
        chat = bool(tokenizer.chat_template) and "-base" not in checkpoint_name(arguments.model)
    prompt = encode(tokenizer, arguments.prompt, chat)
    torch.seed() if arguments.seed is None else torch.manual_seed(arguments.seed)
    start = time.perf_counter()
    output = model.generate(
        torch.tensor([prompt]),
        decoder=decoder,
        return_dict_in_generate=True,
        **{k: getattr(arguments, k) for k in ("max_new_tokens", "temperature", "top_k", "top_p")},
    )
    seconds = time.perf_counter() - start

    answer = output.sequences[0, len(prompt) :]
    text, tokens = tokenizer.decode(answer, skip_special_tokens=True), len(answer)
    result = {"text": text, "tokens": tokens, "forwards": output.forwards, "seconds": seconds}
    print(json.dumps(result) if arguments.json else text)
    print(
        f"{tokens} tokens in {seconds:.2f} s and {output.forwards} forwards: "
        f"{tokens / seconds:.1f} tokens per second, "
        f"{tokens / output.forwards:.2f} tokens per forward",
        file=sys.stderr,
    )
    return 0
