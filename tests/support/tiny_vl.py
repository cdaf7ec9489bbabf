"""A tiny random Qwen2.5-VL, on the golden checkpoints' character vocabulary."""

import torch
import transformers

import d2f_ext
from tests.support.golden import DATA, EOS, MASK

VL_LAYOUT = d2f_ext.Layout(MASK, prompt="causal")
VISION_START, VISION_END, IMAGE, VIDEO = range(100, 104)
SPECIAL_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for m in messages %}{% if m['content'] is string %}{{ m['content'] }}{% else %}"
    "{% for part in m['content'] %}{% if part['type'] == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endif %};{% endfor %}"
)


def tiny_vl():
    config = transformers.Qwen2_5_VLConfig(
        text_config={
            "vocab_size": 128,
            "hidden_size": 128,
            "intermediate_size": 136,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "initializer_range": 0.1,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e2,
                "mrope_section": [8, 12, 12],
            },
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), EOS),
        },
        vision_config={
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_heads": 2,
            "out_hidden_size": 128,
            "fullatt_block_indexes": [1],
            "initializer_range": 0.1,
        },
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
    )
    torch.manual_seed(0)
    return transformers.Qwen2_5_VLForConditionalGeneration(config).eval()


def save_tiny_vl(folder):
    tiny_vl().save_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(DATA / "dream-tiny")
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    size = {"shortest_edge": 56 * 56, "longest_edge": 140 * 140}
    transformers.Qwen2VLImageProcessorPil(size=size).save_pretrained(folder)
    return folder
