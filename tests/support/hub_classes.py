"""Small models with the module names and call signatures of the hub's LLaDA and Dream classes.

They let CI test `patch` on those interfaces without remote code. They give the golden logits.
"""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import PretrainedConfig

from tests.support.golden import DATA


class RMSLayerNorm(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x):
        return self.weight * nn.functional.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(
            x.dtype
        )


class Rotary(nn.Module):
    attention_scaling = 1.0

    def __init__(self, theta):
        super().__init__()
        self.register_buffer("inv_freq", theta ** (-torch.arange(32) / 32), persistent=False)

    def forward(self, x):
        angles = torch.arange(x.shape[2], device=x.device)[:, None] * self.inv_freq.float()
        turned = torch.complex(*x.float().chunk(2, -1)) * torch.polar(
            torch.ones_like(angles), angles
        )
        return torch.cat([turned.real, turned.imag], -1).to(x.dtype)


def split_heads(x):
    return x.unflatten(-1, (-1, 64)).transpose(1, 2)


def add_linears(module, bias=False, **shapes):
    for name, shape in shapes.items():
        module.add_module(name, nn.Linear(*shape, bias=bias))
    return module


class LLaDALlamaBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.attn_norm, self.ff_norm = (RMSLayerNorm(128, config.rms_norm_eps) for _ in range(2))
        self.rotary_emb = Rotary(config.rope_theta)
        add_linears(self, **dict.fromkeys(("q_proj", "k_proj", "v_proj", "attn_out"), (128, 128)))
        add_linears(self, ff_proj=(128, 256), up_proj=(128, 256), ff_out=(256, 128))

    def _scaled_dot_product_attention(
        self, q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False
    ):
        return nn.functional.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p)

    def attention(self, q, k, v, attention_bias=None, layer_past=None, use_cache=False):
        q, k, v = map(split_heads, (q, k, v))
        mask = None if attention_bias is None else attention_bias.clone()
        h = self._scaled_dot_product_attention(
            self.rotary_emb(q), self.rotary_emb(k), v, attn_mask=mask, dropout_p=0.0
        )
        return self.attn_out(h.transpose(1, 2).flatten(2)), None

    def forward(self, x, attention_bias=None):
        h = self.attn_norm(x)
        x = x + self.attention(self.q_proj(h), self.k_proj(h), self.v_proj(h), attention_bias)[0]
        h = self.ff_norm(x)
        return x + self.ff_out(nn.functional.silu(self.ff_proj(h)) * self.up_proj(h))


class LLaDAConfig(PretrainedConfig):
    model_type = "llada"


class DreamConfig(PretrainedConfig):
    model_type = "Dream"


CONFIGS = {"llada": LLaDAConfig, "Dream": DreamConfig}


class HubModel(nn.Module):
    def __init__(self, name):
        super().__init__()
        settings = json.loads((DATA / name / "config.json").read_text())
        self.config = CONFIGS[settings["model_type"]](**settings)
        self.name_or_path, self.model = str(DATA / name), nn.Module()
        self.build(self.config)
        self.load_state_dict(load_file(DATA / name / "model.safetensors"))
        self.eval()


class LLaDAModelLM(HubModel):
    def build(self, config):
        self.model.transformer = nn.ModuleDict(
            {
                "wte": nn.Embedding(128, 128),
                "blocks": nn.ModuleList(LLaDALlamaBlock(config) for _ in range(2)),
                "ln_f": RMSLayerNorm(128, config.rms_norm_eps),
                "ff_out": nn.Linear(128, 128, bias=False),
            }
        )

    def forward(self, input_ids, attention_mask=None):
        parts = self.model.transformer
        x = parts.wte(input_ids)
        for block in parts.blocks:
            x = block(x, attention_bias=attention_mask)
        return SimpleNamespace(logits=parts.ff_out(parts.ln_f(x)))


class DreamSdpaAttention(nn.Module):
    head_dim, num_key_value_groups = 64, 2

    def __init__(self, config):
        super().__init__()
        self.rotary_emb = Rotary(config.rope_theta)
        add_linears(self, bias=True, q_proj=(128, 128), k_proj=(128, 64), v_proj=(128, 64))
        add_linears(self, o_proj=(128, 128))

    def forward(self, hidden_states, attention_mask=None):
        q, k, v = (split_heads(p(hidden_states)) for p in (self.q_proj, self.k_proj, self.v_proj))
        h = torch.nn.functional.scaled_dot_product_attention(
            self.rotary_emb(q),
            self.rotary_emb(k).repeat_interleave(2, 1),
            v.repeat_interleave(2, 1),
            attn_mask=attention_mask.clone() if torch.is_tensor(attention_mask) else None,
            dropout_p=0.0,
            is_causal=False,
        )
        return self.o_proj(h.transpose(1, 2).flatten(2)), None, None


class DreamModel(HubModel):
    def build(self, config):
        def layer():
            mlp = {"gate_proj": (128, 256), "up_proj": (128, 256), "down_proj": (256, 128)}
            return nn.ModuleDict(
                {
                    "input_layernorm": RMSLayerNorm(128, config.rms_norm_eps),
                    "self_attn": DreamSdpaAttention(config),
                    "post_attention_layernorm": RMSLayerNorm(128, config.rms_norm_eps),
                    "mlp": add_linears(nn.Module(), **mlp),
                }
            )

        self.model.embed_tokens = nn.Embedding(128, 128)
        self.model.layers = nn.ModuleList([layer(), layer()])
        self.model.norm = RMSLayerNorm(128, config.rms_norm_eps)
        self.model.rotary_emb = Rotary(config.rope_theta)
        self.lm_head = nn.Linear(128, 128, bias=False)

    def forward(self, input_ids, attention_mask="full"):
        x = self.model.embed_tokens(input_ids)
        for layer in self.model.layers:
            h = layer.input_layernorm(x)
            x = x + layer.self_attn(hidden_states=h, attention_mask=attention_mask)[0]
            h, mlp = layer.post_attention_layernorm(x), layer.mlp
            x = x + mlp.down_proj(nn.functional.silu(mlp.gate_proj(h)) * mlp.up_proj(h))
        return SimpleNamespace(logits=self.lm_head(self.model.norm(x)))

    def diffusion_generate(self, inputs=None, generation_config=None, **kwargs):
        return "Dream's own loop"


def hub_model(family, adapter=False):
    model = {"llada": LLaDAModelLM, "dream": DreamModel}[family](f"{family}-tiny")
    if not adapter:
        return model
    from peft import PeftModel

    return PeftModel.from_pretrained(
        model, str(DATA / f"{family}-tiny-d2f-lora"), torch_device="cpu"
    )
