"""Where torch computes."""

import torch

from qexport.errors import InputError
from qexport.model.checkpoint import Checkpoint
from qexport.model.source import ModelFiles
from qexport.model.spec import ModelSpec


def open_checkpoint(files: ModelFiles, spec: ModelSpec, device: str) -> Checkpoint:
    """Every tensor follows the checkpoint's to its device."""
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"--device cuda: torch {torch.__version__} sees no GPU. "
            "Install a CUDA build of torch, or use --device cpu."
        )
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return Checkpoint(spec, files.shards, files.adapter, device)
