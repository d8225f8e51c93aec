"""Scores the quantized model against the float one on held-out windows, a layer at a time.

The float model's side depends only on the checkpoint and the text, so it is run apart and kept.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

import torch
from torch import Tensor

from qexport.host import windows_at_once
from qexport.kernels.parallel import map_windows
from qexport.kernels.softmax import SlicedSoftmax
from qexport.quantize.weights.rotation import Rotation
from qexport.runtime.activation_store import ActivationStore, write_windows
from qexport.runtime.context import ForwardContext
from qexport.runtime.inputs import BlockFunction, advance
from qexport.runtime.models import FloatModel, SimulatedModel, Streamed

_PROBE_TOKENS = 128  # on which each layer's own error is measured
_LOGIT_ROWS = 128  # tokens at a time, so that a slice of logits stays in the processor's cache
# What leaves the float model's last layer; and the first tokens of what enters and leaves each.
_HIDDEN_FILE, _PROBES_FILE = "hidden.f32", "probes.f32"


@dataclass
class Comparison:
    """Columns with a value for each token of each window, and errors for each layer."""

    kl: Tensor
    log_probs: Tensor  # [2, tokens], float and quantized: of the true next token
    choices: Tensor  # [2, tokens]: the most likely next token
    layer_errors: list[float]  # noise over signal of a layer alone, on the float model's input
    running_errors: list[float]  # the same for all layers so far
    head_seconds: float  # of both sides


def run_float(
    model: FloatModel, windows: Sequence[Sequence[int]], folder: Path, step: Callable[[], None]
) -> None:
    """Run the float model, leaving in `folder` what `compare` needs. `step` follows each layer."""
    hidden = ActivationStore.temporary(model.embed(windows), folder, model.device)
    probes, forward_contexts = [_probe(hidden)], [ForwardContext(model, ids) for ids in windows]
    for layer in range(model.spec.num_hidden_layers):
        hidden = ActivationStore.temporary(
            _through(model, layer, forward_contexts, hidden), folder, model.device
        )
        probes.append(_probe(hidden))
        step()
    write_windows(folder / _HIDDEN_FILE, hidden)
    write_windows(folder / _PROBES_FILE, probes)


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

    hidden = ActivationStore.temporary(quantized.embed(windows), scratch, device)
    layer_errors, running_errors = [], []
    forward_contexts = [
        ForwardContext(quantized, ids) for ids in (*windows, windows[0][:_PROBE_TOKENS])
    ]
    side_by_side = len(windows) >= windows_at_once(torch.get_num_threads())
    for layer in range(spec.num_hidden_layers):
        # The short probe comes last, for a core that would otherwise wait for the last window.
        # Too few windows to go side by side have every core in turn, so then it follows them.
        batches = [chain(hidden, [probes[layer]])] if side_by_side else [hidden, [probes[layer]]]
        outputs = _through(quantized, layer, forward_contexts, *batches)
        hidden = ActivationStore.temporary(islice(outputs, len(windows)), scratch, device)
        (alone,) = outputs
        layer_errors.append(_relative_error(alone, probes[layer + 1]))
        running_errors.append(_relative_error(_probe(hidden), probes[layer + 1]))
        step()

    # A window's last token has no next one; it is given token 0, and left out of perplexity.
    targets = torch.tensor([token for ids in windows for token in (*ids[1:], 0)], device=device)
    float_hidden = ActivationStore.open(
        float_folder / _HIDDEN_FILE, lengths, spec.hidden_size, device
    )
    score, first_id, started = SlicedSoftmax(targets), 0, time.perf_counter()
    for heads in zip(original.head_slices(), quantized.head_slices(), strict=True):
        first_id += _score_slice(score, first_id, heads, float_hidden, hidden)
        step()
    return Comparison(*score.finish(), layer_errors, running_errors, time.perf_counter() - started)


def _score_slice(
    score: SlicedSoftmax, first_id: int, heads: Sequence[BlockFunction], *sides: ActivationStore
) -> int:
    """Score one slice of the vocabulary, and return how many ids it has."""
    starts: list[int] = []

    def pieces() -> Iterator[Tensor]:
        token = 0
        for pair in zip(*sides, strict=True):
            for piece in torch.cat(pair).split(_LOGIT_ROWS, 2):
                starts.append(token)
                token += piece.shape[2]
                yield piece

    def add(number: int, piece: Tensor) -> Tensor:
        both = [head(x[None])[0][0, 0] for head, x in zip(heads, piece, strict=True)]
        score.add(starts[number], first_id, torch.stack(both))  # no two pieces share a token
        return torch.tensor(both[0].shape[1])

    return int(max(map_windows(add, pieces())))


def _through(
    model: Streamed,
    layer: int,
    forward_contexts: Sequence[ForwardContext],
    *batches: Iterable[Tensor],
) -> Iterator[Tensor]:
    """Run windows through a layer. Each window of the batches has its own forward context."""
    block, done = model.layer(layer), 0

    def run(first: int, number: int, hidden: Tensor) -> Tensor:
        return advance(block, model.spec, layer, hidden, forward_contexts[first + number])[0]

    for inputs in batches:
        for output in map_windows(partial(run, done), inputs):
            done += 1
            yield output


def _probe(hidden: ActivationStore) -> Tensor:
    return next(iter(hidden))[:, :, :_PROBE_TOKENS].clone()


def _relative_error(got: Tensor, wanted: Tensor) -> float:
    """Measure the error token by token, so that the first token's huge values hide nothing."""
    return float(((got - wanted).square().sum(-1) / (wanted.square().sum(-1) + 1e-20)).mean())
