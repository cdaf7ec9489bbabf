"""States of a model in which decoding would quietly give other tokens than its owner expects."""

from torch import nn

from d2f_ext.models.families import HUB_LLADA, LLAMA, Architecture

# Their hooks only record outputs.
HARMLESS_HOOKS = ("transformers.",)


def check_model(model: nn.Module, architecture: Architecture) -> None:
    _reject_untranslated_adapters(model, architecture)
    _reject_skipped_hooks(model, architecture)


def _reject_untranslated_adapters(model: nn.Module, architecture: Architecture) -> None:
    """PEFT only warns when it drops the tensors of an adapter whose names do not match."""
    for config in getattr(model, "peft_config", {}).values():
        if architecture.anatomy is LLAMA and HUB_LLADA.layer.out in (
            getattr(config, "target_modules", None) or ()
        ):
            raise ValueError(
                "this adapter has the names of the hub's LLaDA class, so PEFT has not loaded its "
                "tensors here; open it with d2f_ext.load(model, adapter=...)"
            )


def _reject_skipped_hooks(model: nn.Module, architecture: Architecture) -> None:
    """Decoding calls a layer's norms and projections, not the modules that hold them."""
    anatomy = architecture.anatomy
    holders = {name.rpartition(".")[0] for name in anatomy.layer} | {""}
    for index, layer in model.get_submodule(anatomy.layers).named_children():
        for name in holders:
            module = layer.get_submodule(name)
            for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
                if not getattr(hook, "__module__", "").startswith(HARMLESS_HOOKS):
                    path = f"{anatomy.layers}.{index}.{name}".rstrip(".")
                    raise ValueError(
                        f"generate cannot run the hook on {path}; remove it, or hook the "
                        "embedding, a norm, a projection or the head instead"
                    )
