"""The best of stock PyTorch: a static cache, and the whole step compiled into CUDA graphs.

It is given every advantage: a merged adapter, no copy of grouped keys, a cache of the exact size,
and the head on only the active block, without the shift of Dream's logits.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from benchmarks.schedule import BLOCK, TOKENS_PER_FORWARD, WINDOW, windows


def attend_with_sdpa(q: Tensor, k: Tensor, v: Tensor, ends: Tensor) -> Tensor:
    visible = torch.arange(k.shape[2], device=q.device) < ends[:, None, :, None]
    folded = q.reshape(len(q), k.shape[1], -1, q.shape[3])
    mask = visible.repeat(1, 1, q.shape[1] // k.shape[1], 1)
    return scaled_dot_product_attention(folded, k, v, mask).reshape(q.shape)


def attend_with_flex(q: Tensor, k: Tensor, v: Tensor, ends: Tensor) -> Tensor:
    def hide(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.where(key < ends[batch, query], score, -torch.inf)

    attended: Any = flex_attention(q, k, v, score_mod=hide, enable_gqa=True)
    return attended


ATTENTION = {"sdpa": attend_with_sdpa, "flex": attend_with_flex}


class StockDecoder:
    """`model` is a plain Llama or Qwen2."""

    def __init__(self, model: Any, rows: int, length: int, attention: str, compiled: bool) -> None:
        self.model, self.attend, self.mask_id = (
            model,
            ATTENTION[attention],
            model.config.mask_token_id,
        )
        self.head_dim = model.model.layers[0].self_attn.head_dim
        length = -(-(length + BLOCK) // 128) * 128
        weight = model.lm_head.weight
        shape = rows, model.config.num_key_value_heads, length, self.head_dim
        self.caches = [[weight.new_zeros(shape) for _ in "kv"] for _ in model.model.layers]
        self.tokens = torch.zeros(rows, length, dtype=torch.int64, device=weight.device)
        for tensor in (self.tokens, *(x for pair in self.caches for x in pair)):
            torch._dynamo.mark_static_address(tensor)
        torch.compiler.reset()
        settings = {"mode": "reduce-overhead", "fullgraph": True, "dynamic": False}
        compile_step: Any = torch.compile(disable=not compiled, **settings)  # type: ignore[call-overload]
        self.diffusion_step = compile_step(self._diffusion_step)
        self.next_token_step = compile_step(self._next_token_step)

    def diffuse(self, prompts: Sequence[Tensor], new_tokens: int) -> Iterator[int]:
        """Rows advance in lockstep. Yields each step's window, after reading its result back."""
        starts = self._prefill(prompts)
        for begin, _, active in windows(new_tokens):
            self.diffusion_step(starts + begin, starts + active).tolist()
            yield WINDOW

    def autoregress(self, prompts: Sequence[Tensor], new_tokens: int) -> Iterator[int]:
        starts = self._prefill(prompts)
        for step in range(new_tokens):
            self.next_token_step(starts + (step - 1)).tolist()
            yield 1

    def _prefill(self, prompts: Sequence[Tensor]) -> Tensor:
        """One prompt at a time, so with no padding, on SDPA's fastest kernel."""
        self.tokens.fill_(self.mask_id)
        for row, prompt in enumerate(prompts):
            self.tokens[row, : len(prompt)] = prompt
            self._layers(prompt[None], torch.arange(len(prompt), device=prompt.device)[None], row)
        return torch.tensor([[len(prompt)] for prompt in prompts], device=self.tokens.device)

    def _layers(self, ids: Tensor, positions: Tensor, ends_or_row: Tensor | int) -> Tensor:
        """Attends up to the given ends or, given a row of the cache, prefills it."""
        body = self.model.model
        x = body.embed_tokens(ids)
        cos, sin = body.rotary_emb(x, positions)
        rows = torch.arange(len(ids), device=ids.device)[:, None]
        for layer, (keys, values) in zip(body.layers, self.caches, strict=True):
            h, parts = layer.input_layernorm(x), layer.self_attn
            q, k, v = (
                project(h).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
                for project in (parts.q_proj, parts.k_proj, parts.v_proj)
            )
            q, k = apply_rotary_pos_emb(q, k, cos, sin)
            if isinstance(ends_or_row, int):
                keys[ends_or_row, :, : k.shape[2]], values[ends_or_row, :, : k.shape[2]] = (
                    k[0],
                    v[0],
                )
                h = scaled_dot_product_attention(q, k, v, enable_gqa=True)
            else:
                keys[rows, :, positions], values[rows, :, positions] = (
                    k.transpose(1, 2),
                    v.transpose(1, 2),
                )
                h = self.attend(q, keys, values, ends_or_row)
            x = x + parts.o_proj(h.transpose(1, 2).flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return body.norm(x)

    def _diffusion_step(self, begins: Tensor, actives: Tensor) -> Tensor:
        offsets = torch.arange(WINDOW, device=begins.device)
        positions, block = begins + offsets, actives + offsets[:BLOCK]
        ends = begins + (offsets // BLOCK + 1) * BLOCK
        hidden = self._layers(self.tokens.gather(1, positions), positions, ends)
        logits = self.model.lm_head(hidden.take_along_dim((block - begins)[..., None], dim=1))
        confidence, proposals = logits.softmax(-1, dtype=torch.float32).max(-1)
        masked = self.tokens.gather(1, block) == self.mask_id
        chosen = confidence.where(masked, -1).topk(TOKENS_PER_FORWARD).indices
        committed = proposals.gather(1, chosen).clamp(max=self.mask_id - 1)
        self.tokens.scatter_(1, actives + chosen, committed)
        return committed

    def _next_token_step(self, positions: Tensor) -> Tensor:
        hidden = self._layers(self.tokens.gather(1, positions), positions, positions + 1)
        token = self.model.lm_head(hidden).argmax(-1)
        self.tokens.scatter_(1, positions + 1, token)
        return token


def add_stock_arguments(parser: Any) -> None:
    parser.add_argument(
        "--attention",
        nargs="+",
        choices=ATTENTION,
        help="for the stock contenders; default: both on a GPU, sdpa on a CPU",
    )
    parser.add_argument(
        "--no-compile", action="store_true", help="leave the stock contenders eager"
    )


def stock_decoders(
    model: Any, rows: int, length: int, arguments: Any
) -> Iterator[tuple[str, StockDecoder]]:
    """Merges the adapter into `model`, so these contenders go last."""
    plain = model.merge_and_unload() if hasattr(model, "merge_and_unload") else model
    for attention in (
        arguments.attention or list(ATTENTION)[: 1 + (arguments.device.type == "cuda")]
    ):
        name = f"{attention}, {'eager' if arguments.no_compile else 'compiled'}"
        yield name, StockDecoder(plain, rows, length, attention, not arguments.no_compile)
