"""Opens LLaDA and Dream checkpoints as transformers' own Llama and Qwen2, without remote code."""

import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    LlamaConfig,
    PretrainedConfig,
    Qwen2Config,
)
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from d2f_ext.models.families import llama_names, llama_settings


class SavedInHubForm:
    """Saves as the checkpoint's own config, so that the hub's classes open what we save."""

    hub_config: dict[str, Any]
    dtype: Any
    vocab_size: int

    def to_json_file(self, json_file_path: str | os.PathLike[str], use_diff: bool = True) -> None:
        config = {key: value for key, value in self.hub_config.items() if key != "dtype"}
        config["torch_dtype"] = str(self.dtype).removeprefix("torch.")
        if self.vocab_size != llama_settings(config)["vocab_size"]:
            config |= {
                key: self.vocab_size for key in ("vocab_size", "embedding_size") if key in config
            }
        Path(json_file_path).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


class LLaDAConfig(SavedInHubForm, LlamaConfig):
    model_type = "llada"


class DreamConfig(SavedInHubForm, Qwen2Config):
    model_type = "Dream"


def optional_file(name: str, file: str, **hub_options: Any) -> Path | None:
    path = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub_options)
    return None if path is None else Path(path)


def read_config(name: str, **hub_options: Any) -> dict[str, Any]:
    config = PretrainedConfig.get_config_dict(name, **hub_options)[0]
    if not config:
        raise FileNotFoundError(f"{name} has no config.json, so it is not a model checkpoint")
    config.pop("_commit_hash", None)
    if "auto_map" in config and not os.path.isdir(name):
        # A saved copy has no modelling code beside it, so it must name the repository that has.
        config["auto_map"] = {
            key: path if "--" in path else f"{name}--{path}"
            for key, path in config["auto_map"].items()
        }
    return config


def diffusion_config(hub_config: dict[str, Any]) -> PretrainedConfig:
    settings = {
        key: value
        for key, value in llama_settings(hub_config).items()
        if key not in ("model_type", "architectures", "auto_map")
    }
    settings |= {"is_causal": False, "use_cache": False}
    settings.setdefault("dtype", settings.pop("torch_dtype", hub_config.get("torch_dtype")))
    config_class = LLaDAConfig if hub_config["model_type"] == "llada" else DreamConfig
    return config_class(**settings, hub_config=hub_config)


def generation_config(name: str, hub_config: dict[str, Any], **source: Any) -> GenerationConfig:
    """Without Dream's temperature of 0, which transformers warns about and refuses to save."""
    path = optional_file(name, GENERATION_CONFIG_NAME, **source)
    if path is None:
        tokens = {key: value for key, value in hub_config.items() if key.endswith("_token_id")}
        return GenerationConfig(**tokens)
    settings = json.loads(path.read_bytes())
    ignored = ("temperature", "top_k", "top_p", "_from_model_config")
    return GenerationConfig(**{key: value for key, value in settings.items() if key not in ignored})


def load_model(
    name: str,
    hub_config: dict[str, Any],
    dtype: torch.dtype | str | None,
    source: dict[str, Any],
    **options: Any,
) -> Any:
    sees = "vision_config" in hub_config
    model_class: Any = transformers.AutoModelForImageTextToText if sees else AutoModelForCausalLM
    if hub_config["model_type"] == "llada":
        model_class = transformers.LlamaForCausalLM
        options["key_mapping"] = llama_names(hub_config["n_layers"])
    elif hub_config["model_type"] == "Dream":
        model_class = transformers.Qwen2ForCausalLM
    if hub_config["model_type"] in ("llada", "Dream"):
        options["config"] = diffusion_config(hub_config)
        options["generation_config"] = generation_config(name, hub_config, **source)
    model, report = model_class.from_pretrained(
        name, dtype=dtype or "auto", output_loading_info=True, trust_remote_code=False, **options
    )
    for problem, key in (("lacks", "missing_keys"), ("has unknown", "unexpected_keys")):
        if names := sorted(report[key]):
            raise ValueError(
                f"{name} {problem} tensors: {', '.join(names[:4])} ({len(names)} in all)"
            )
    return model
