"""Tiny random multimodal checkpoints, written by transformers itself."""

import json

import transformers
from safetensors.torch import save_file

from tests import tiny

KINDS = {
    "gemma3": "gemma3",
    "llava": "llama3",
    "idefics3": "llama",
    "mistral3": "ministral3",
}  # and their text families
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
_OLD_NAMES = {"model.language_model.": "language_model.model.", "lm_head": "language_model.lm_head"}


def save_multimodal(kind, folder, old_names=False):
    """Gemma's is laid out as Gemma 3 4B is: tied by default, with a text_config of few keys."""
    tied = kind in ("gemma3", "mistral3")
    text = tiny.make_model(KINDS[kind], tie_word_embeddings=tied)
    config = transformers.AutoConfig.for_model(
        kind, text_config=text.config.to_dict(), vision_config=dict(_VISION), pad_token_id=None
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.eval().requires_grad_(False)
    decoder = model.model.text_model if kind == "idefics3" else model.model.language_model
    decoder.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    tiny.save(model, folder)

    tensors = {n: t for n, t in model.state_dict().items() if not (tied and "lm_head" in n)}
    for new, old in _OLD_NAMES.items() if old_names and kind != "idefics3" else ():
        tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    saved = json.loads((folder / "config.json").read_text())
    if kind == "gemma3":
        defaults = transformers.Gemma3TextConfig().to_dict()
        non_default = {k: v for k, v in saved["text_config"].items() if v != defaults.get(k)}
        saved = {"model_type": kind, "text_config": non_default}
    (folder / "config.json").write_text(json.dumps(saved))
    return model
