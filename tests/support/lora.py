"""LoRA adapters, saved by PEFT."""

import copy

import peft
import torch

from tests.helpers import reference_model, reference_tokenizer


def save_lora(model, folder, trained=True, embeddings="auto", **options):
    options = {"target_modules": ["q_proj"], "r": 4, "lora_alpha": 8} | copy.deepcopy(
        options
    )  # PEFT edits the lists
    config = peft.LoraConfig(**options)
    tuned = peft.get_peft_model(model, config).eval()
    for parameter in tuned.parameters():
        if parameter.requires_grad and trained:
            parameter.requires_grad_(False).normal_(0, 0.1)
    tuned.save_pretrained(folder, save_embedding_layers=embeddings)
    return tuned


def save_adapters(project, folder):
    """They differ in rank, in modules and in layers. Returns the settings and the merged models."""
    torch.manual_seed(0)
    options = {
        "Support": {"target_modules": "all-linear", "r": 4, "lora_alpha": 6},
        "legal": {
            "target_modules": ["o_proj", "down_proj"],
            "r": 6,
            "layers_to_transform": [1],
            "lora_alpha": 24,
        },
    }
    merged = {}
    for name, lora_options in options.items():
        merged[name] = save_lora(
            reference_model(folder), project.folder / name, **lora_options
        ).merge_and_unload()
        reference_tokenizer(folder).save_pretrained(project.folder / name)
    return [f"model.adapters.{name}={project.folder / name}" for name in options], merged
