"""Compares the quantized and the float model on held-out windows, one layer at a time.

The float model's results depend only on the checkpoint and the text, so they are computed
separately and cached.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from qexport.kernels.parallel import map_windows
from qexport.kernels.softmax import SlicedSoftmax
from qexport.model.sublayers.experts import Experts
from qexport.model.sublayers.routing import recorded_choices
from qexport.quantize.weights.rotation import Rotation
from qexport.runtime.activation_store import ActivationStore, write_windows
from qexport.runtime.blocks import Windows, forward_sequence, run_blocks
from qexport.runtime.context import ForwardContext
from qexport.runtime.inputs import BlockFunction
from qexport.runtime.models import FloatModel, SimulatedModel, Streamed

_PROBE_TOKENS = 128  # each layer's error is measured on this many leading tokens
# Tokens at a time, so that a slice of logits stays in the processor's cache. A wider model has
# narrower slices, and so takes more.
_FEWEST_LOGIT_ROWS, _CHANNELS_A_ROW = 128, 4
# The float model's final hidden states, and the leading tokens of each layer's input and output.
_HIDDEN_FILE, _PROBES_FILE = "hidden.f32", "probes.f32"
_CHOICES_FILE = "experts.safetensors"  # those that each layer chose for the leading tokens


@dataclass
class Comparison:
    """Results for each token of the concatenated windows, and errors for each layer."""

    kl: Tensor  # [tokens]
    log_probs: Tensor  # [2, tokens], float and quantized: of the true next token
    choices: Tensor  # [2, tokens]: the most likely next token
    layer_errors: list[float]  # each layer's noise-to-signal ratio on the float model's input
    running_errors: list[float]  # the same ratio, accumulated over all layers so far
    other_experts: dict[int, float]  # by layer, the share of tokens whose experts differ
    head_seconds: float  # the CPU time in both models' LM heads


def run_float(
    model: FloatModel, windows: Sequence[Sequence[int]], folder: Path, step: Callable[[], None]
) -> None:
    """Run the float model, leaving in `folder` what `compare` needs. `step` follows each layer."""
    probes = [_probe(model.embed(windows[:1]))]

    choices: dict[str, Tensor] = {}

    def keep_probe(block: BlockFunction, layer: int, outputs: Windows) -> None:
        if model.spec.layer_kinds[layer].find(Experts):
            choices[str(layer)] = _chosen_experts(model, block, layer, probes[-1], windows[0])
        probes.append(_probe(outputs))
        step()

    hidden = _run_layers(model, windows, folder, keep_probe)
    write_windows(folder / _HIDDEN_FILE, hidden)
    write_windows(folder / _PROBES_FILE, probes)
    save_file(choices, folder / _CHOICES_FILE)


def _chosen_experts(
    model: Streamed, block: BlockFunction, layer: int, probe: Tensor, ids: Sequence[int]
) -> Tensor:
    with recorded_choices() as found:
        forward_sequence(block, layer, probe, ForwardContext(model, ids[:_PROBE_TOKENS]))
    return found[0].cpu()


def compare(
    original: FloatModel,
    quantized: SimulatedModel,
    rotation: Rotation,
    windows: Sequence[Sequence[int]],
    float_folder: Path,
    scratch: Path,
    step: Callable[[], None],
) -> Comparison:
    """Compare two models' predictions.

    `step` is called for each layer, and for each slice of the vocabulary.
    """
    spec, device, lengths = original.spec, original.device, [len(ids) for ids in windows]
    probe_lengths = [min(lengths[0], _PROBE_TOKENS)] * (spec.num_hidden_layers + 1)
    stored = ActivationStore.open(
        float_folder / _PROBES_FILE, probe_lengths, spec.hidden_size, device
    )
    probes = [rotation.entering(layer, probe) for layer, probe in enumerate(stored)]

    layer_errors, running_errors = [], []
    probe_context = ForwardContext(quantized, windows[0][:_PROBE_TOKENS])

    choices, other_experts = load_file(float_folder / _CHOICES_FILE), {}
    entering = [_probe(quantized.embed(windows[:1]))]

    def measure_layer(block: BlockFunction, layer: int, outputs: Windows) -> None:
        if str(layer) in choices:
            chosen = _chosen_experts(quantized, block, layer, entering[0], windows[0])
            other_experts[layer] = float((chosen != choices[str(layer)]).any(-1).double().mean())
        entering[0] = _probe(outputs)
        alone = forward_sequence(block, layer, probes[layer], probe_context)
        layer_errors.append(_relative_error(alone, probes[layer + 1]))
        running_errors.append(_relative_error(_probe(outputs), probes[layer + 1]))
        step()

    hidden = _run_layers(quantized, windows, scratch, measure_layer)

    # A window's last token has no next one; it is given token 0, and left out of perplexity.
    targets = torch.tensor([token for ids in windows for token in (*ids[1:], 0)], device=device)
    float_hidden = ActivationStore.open(
        float_folder / _HIDDEN_FILE, lengths, spec.hidden_size, device
    )
    score, first_id, started = SlicedSoftmax(targets), 0, time.process_time()
    for heads in zip(original.head_slices(), quantized.head_slices(), strict=True):
        first_id += _score_slice(score, first_id, heads, float_hidden, hidden)
        step()
    by_layer = layer_errors, running_errors, other_experts
    return Comparison(*score.finish(), *by_layer, time.process_time() - started)


def _score_slice(
    score: SlicedSoftmax, first_id: int, heads: Sequence[BlockFunction], *sides: Windows
) -> int:
    """Score one slice of the vocabulary, and return how many ids it has."""
    starts: list[int] = []

    def pieces() -> Iterator[Tensor]:
        token = 0
        for pair in zip(*sides, strict=True):
            rows = max(_FEWEST_LOGIT_ROWS, pair[0].shape[-1] // _CHANNELS_A_ROW)
            for piece in torch.cat(pair).split(rows, 2):
                starts.append(token)
                token += piece.shape[2]
                yield piece

    def add(number: int, piece: Tensor) -> Tensor:
        both = [head(x[None])[0][0, 0] for head, x in zip(heads, piece, strict=True)]
        score.add(starts[number], first_id, torch.stack(both))  # no two pieces share a token
        return torch.tensor(both[0].shape[1])

    return int(max(map_windows(add, pieces())))


def _run_layers(
    model: Streamed,
    windows: Sequence[Sequence[int]],
    scratch: Path,
    after_layer: Callable[[BlockFunction, int, Windows], None],
) -> Windows:
    """Give the last layer's output, [1, 1, T, C], for each window of token ids."""
    return run_blocks(
        model.layer,
        model.spec.num_hidden_layers,
        model.embed(windows),
        [ForwardContext(model, ids) for ids in windows],
        forward_sequence,
        after_block=after_layer,
        store=partial(ActivationStore.temporary, folder=scratch, device=model.device),
        parallel=True,
    )


def _probe(hidden: Windows) -> Tensor:
    return next(iter(hidden))[:, :, :_PROBE_TOKENS].clone()


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Average the noise-to-signal ratio over the tokens of two [1, 1, T, C] tensors.

    The ratio is taken per token, so that the first token's large activations do not mask the rest.
    """
    return float(
        ((actual - expected).square().sum(-1) / (expected.square().sum(-1) + 1e-20)).mean()
    )
