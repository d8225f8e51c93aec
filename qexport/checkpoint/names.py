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
_HEAD_MODULES = ("lm_head", "unembed_tokens")  # transformers' name, and Tinker's
_VISION_MODULES = ("vision_model", "connector", "vision_tower", "multi_modal_projector", "visual")
# The parts of multimodal models that turn images, video or audio into embeddings. They do not run
# on a prompt of text alone.
_ENCODER_MODULES = {
    *_VISION_MODULES,
    *("vision_encoder", "vision_projection", "vision_resampler", "embed_vision", "vit", "vpm"),
    *("image_tower", "image_newline", "video_tower", "audio_tower", "embed_audio"),
    *("projector", "mm_projector", "layerwise_projectors", "spatial_projectors", "mlp1"),
    *("aligner", "merger", "resampler", "density_router"),
    *("qformer", "query_tokens", "language_projection"),
}
# A critic's head or model, and the draft layers of multi-token prediction.
_AUXILIARY_MODULES = {"v_head", "value_head", "value_model", "mtp"}


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _split(name: str) -> tuple[str, list[str]]:
    """Give the top-level module that a name lies in, and the rest of the name."""
    parts = list(itertools.dropwhile(_CONTAINERS.__contains__, unwrapped(name).split(".")))
    return (parts[0], parts[1:]) if parts else ("", [])


def model_name(name: str) -> str | None:
    """Give LlamaForCausalLM's name, or transformers' in a vision encoder; None for any other."""
    module, rest = _split(name)
    if module in _DECODER_MODULES + _VISION_MODULES:
        return ".".join(["model", module, *rest])
    return ".".join(["lm_head", *rest]) if module in _HEAD_MODULES else None


def is_in_encoder(name: str) -> bool:
    """Tell whether a tensor belongs to a known image, video or audio encoder."""
    return _split(name)[0] in _ENCODER_MODULES


def is_auxiliary(name: str) -> bool:
    """Tell whether a tensor belongs to a module that generation does not run."""
    return _split(name)[0] in _AUXILIARY_MODULES
