"""transformers' configs that stand in for the hub's, and save as what they were read from."""

import copy
import json
import os
from pathlib import Path
from typing import Any

from transformers import LlamaConfig, Qwen2_5_VLConfig, Qwen2Config, Qwen3Config

from d2f_ext.models.families import llama_settings


class SavedInHubForm:
    """Saves as the checkpoint's own config, so that the hub's classes open what we save."""

    hub_config: dict[str, Any]
    dtype: Any
    get_text_config: Any

    def to_json_file(self, json_file_path: str | os.PathLike[str], use_diff: bool = True) -> None:
        config, vocabulary = copy.deepcopy(self.hub_config), self.get_text_config().vocab_size
        config.pop("dtype", None)
        config["torch_dtype"] = str(self.dtype).removeprefix("torch.")
        if vocabulary != llama_settings(config)["vocab_size"]:
            for part in (config, config.get("text_config") or {}):
                part |= {key: vocabulary for key in ("vocab_size", "embedding_size") if key in part}
        Path(json_file_path).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


class LLaDAConfig(SavedInHubForm, LlamaConfig):
    model_type = "llada"


class DreamConfig(SavedInHubForm, Qwen2Config):
    model_type = "Dream"


class BlockQwen2Config(SavedInHubForm, Qwen2Config):
    pass


class BlockQwen3Config(SavedInHubForm, Qwen3Config):
    pass


class BlockVisionConfig(SavedInHubForm, Qwen2_5_VLConfig):
    pass


# The config and the model that stand in for a bidirectional type, or for a block model's base.
STAND_INS: dict[str, tuple[Any, str]] = {
    "llada": (LLaDAConfig, "LlamaForCausalLM"),
    "Dream": (DreamConfig, "Qwen2ForCausalLM"),
    "qwen2": (BlockQwen2Config, "Qwen2ForCausalLM"),
    "qwen3": (BlockQwen3Config, "Qwen3ForCausalLM"),
    "qwen2_5_vl": (BlockVisionConfig, "Qwen2_5_VLForConditionalGeneration"),
}
