"""Maps the tensor names that trainers and multimodal models write to a plain decoder's names."""

import itertools

# What torch.compile, DDP, FSDP, activation checkpointing and Lightning put around a module.
_WRAPPERS = {
    "_orig_mod",
    "module",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
}
# The modules that a decoder lies in: PEFT's, PPO's, a multimodal model's, and the causal LM's own.
_CONTAINERS = {"base_model", "pretrained_model", "policy", "language_model", "text_model", "model"}
_DECODER_MODULES = (
    "embed_tokens",
    "layers",
    "norm",
    "embedding_norm",
    "embed_tokens_per_layer",
    "per_layer_model_projection",
    "per_layer_projection_norm",
)


_TOWER_MODULES = ("vision_model", "connector", "vision_tower", "multi_modal_projector", "visual")


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def model_name(name: str, with_tower: bool = True) -> str | None:
    """Give the name as LlamaForCausalLM has it, or transformers' for a tower's; None for others."""
    parts = list(itertools.dropwhile(_CONTAINERS.__contains__, unwrapped(name).split(".")))
    if parts and parts[0] in _DECODER_MODULES + _TOWER_MODULES * with_tower:
        return ".".join(["model", *parts])
    return ".".join(parts) if parts[:1] == ["lm_head"] else None
