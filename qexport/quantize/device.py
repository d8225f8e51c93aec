"""Chooses the device for a checkpoint. A GPU is used only if its first layer matches the CPU's."""

from collections.abc import Callable

import torch
from torch import Tensor

from qexport.checkpoint.reader import Checkpoint, open_checkpoint
from qexport.checkpoint.source import ModelFiles
from qexport.config.recipe import Recipe
from qexport.config.rules import Format
from qexport.errors import InputError
from qexport.kernels.matmul import FastLinears, linear
from qexport.model.decoder import float_block
from qexport.model.spec import ModelSpec
from qexport.quantize.weights.outliers import Outliers
from qexport.quantize.weights.rotation import Rotation
from qexport.quantize.weights.rounding import round_nearest_
from qexport.runtime.context import ForwardContext
from qexport.runtime.inputs import advance

_TOKENS = 32
# The largest ratio of noise power to signal power. The few weights that round differently on a GPU
# cause far less.
_MAX_ERROR = 1e-5


def open_on_device(
    files: ModelFiles,
    spec: ModelSpec,
    device: str,
    warn: Callable[[str], None],
    applied: int | None = None,
) -> Checkpoint:
    """Open the weights on `device`: auto, cpu or cuda. `applied` merges in a switchable adapter."""
    on_cpu = open_checkpoint(files, spec, "cpu", applied)
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return on_cpu
    if not torch.cuda.is_available():
        raise InputError(
            f"--device cuda: torch {torch.__version__} sees no GPU. "
            "Install a CUDA build of torch, or use --device cpu."
        )
    on_gpu = open_checkpoint(files, spec, "cuda", applied)
    if not (fault := disagreement(on_cpu, on_gpu)):
        return on_gpu
    if device == "cuda":
        raise InputError(f"--device cuda: the GPU {fault}. Use --device cpu.")
    warn(f"The GPU {fault}, so the CPU does the work. --device cpu skips this trial.")
    return on_cpu


def disagreement(trusted: Checkpoint, tried: Checkpoint) -> str | None:
    """Describe how the first layer of `tried` fails or differs from `trusted`, or return None."""
    expected = _first_layer(trusted)
    try:
        actual = _first_layer(tried).cpu()
    except Exception as error:  # drivers and kernels fail in many ways
        return f"fails on the first layer ({str(error).strip()[:200]})"
    if (actual - expected).square().sum() <= _MAX_ERROR * expected.square().sum():
        return None
    return "computes another first layer than the CPU"


@torch.no_grad()
def _first_layer(checkpoint: Checkpoint) -> Tensor:
    """Compute the first layer's residual update, [1, 1, T, C], with rotated 8-bit weights."""
    spec, rotation = checkpoint.spec, Rotation(checkpoint, Recipe(), Outliers())
    ids = torch.arange(_TOKENS) * (spec.vocab_size // _TOKENS)
    hidden, forward_context = (
        rotation.hidden(checkpoint.embed(ids)),
        ForwardContext(checkpoint, ids.tolist()),
    )
    weights = rotation.layer(0, checkpoint.layer(0))
    for name in spec.layer_kinds[0].linears:
        round_nearest_(weights[f"{name}.weight"], Format(8))
    with FastLinears(linear):
        return advance(float_block(spec, 0, weights), spec, 0, hidden, forward_context)[0] - hidden
