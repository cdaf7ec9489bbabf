"""Tiny random Llama and Qwen2 models."""

import torch
import transformers

import d2f_ext

CAUSAL = d2f_ext.Layout(mask_token_id=0, shifted=True, prompt="causal")
ONE_BY_ONE = d2f_ext.D2F(block_size=1, add_threshold=1.0)


def tiny_model(kind="Llama", **overrides):
    settings = {
        "vocab_size": 131,
        "hidden_size": 192,
        "intermediate_size": 136,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 2,
    }
    config = getattr(transformers, f"{kind}Config")(**settings | overrides)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def with_lora(model, **settings):
    from peft import LoraConfig, get_peft_model

    defaults = {"r": 3, "target_modules": ["q_proj", "v_proj", "down_proj"]}
    adapted = get_peft_model(model, LoraConfig(**defaults | settings))
    randomise_adapters(adapted)
    return adapted.eval()


def randomise_adapters(model):
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)


def greedy(model, prompt, new_tokens):
    """Autoregressive decoding by whole forwards. Token 0 is the mask, and so never chosen."""
    with torch.no_grad():
        for _ in range(new_tokens):
            token = model(input_ids=prompt).logits[:, -1:, 1:].argmax(-1) + 1
            prompt = torch.cat([prompt, token], dim=1)
    return prompt
