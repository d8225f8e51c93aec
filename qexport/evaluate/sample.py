"""Simulates the inference steps on which the compiled graphs are verified."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from qexport.ir.block import Array, QuantizedBlock
from qexport.ir.simulate import Simulation
from qexport.model.network import BlockKind
from qexport.model.spec import LORA_STRENGTH, ModelSpec
from qexport.model.sublayers.declarations import Carry
from qexport.model.sublayers.experts import Experts
from qexport.model.sublayers.modules import MASKED
from qexport.qnn.reference import TIE_ERROR, Reference, Step
from qexport.runtime.blocks import run_blocks
from qexport.runtime.context import ForwardContext
from qexport.runtime.inputs import empty_past, layer_inputs, side_inputs, updated
from qexport.runtime.models import SimulatedModel, logits

_PROMPT_TOKENS = 48
# In standard deviations of a token's scores: about twice what an SQNR of 35 dB moves a gap by.
_NEAR_TIE = 0.05


def usable_prompt(model: SimulatedModel, ids: Sequence[int]) -> list[int]:
    """Drop the tokens whose embedding is so near zero that the first norm's epsilon dominates.

    Their queries, keys and values are pure rounding noise, which a later norm can amplify to full
    scale. Two correct implementations then disagree, on that token and on all that attend to it.
    """
    (hidden,) = model.embed([ids])
    trained = hidden[0, 0].square().mean(-1) > model.spec.rms_norm_eps / 100
    tokens = list(compress(ids, trained.tolist())) or list(ids)
    return (tokens * 2 if len(tokens) < 2 else tokens)[:_PROMPT_TOKENS]


def simulate_steps(
    model: SimulatedModel, prompt: Sequence[int], steps: Sequence[Step]
) -> list[Reference]:
    """Simulate each step after the prompt, and record every layer's inputs and outputs.

    The model may have only its first blocks.
    """
    blocks = model.spec.blocks[: len(model.model.folders)]

    def load(layer: int) -> Simulation:
        return Simulation(_adapted(model, model.spec.layers[layer].index), model.device)

    traces = [_StepTrace(model, prompt, step) for step in steps]
    embedded = [trace.hidden[0] for trace in traces]
    layers = sum(block.kind is BlockKind.LAYER for block in blocks)
    hidden = torch.cat(
        list(run_blocks(load, layers, embedded, traces, _trace_layer, parallel=True)), 2
    )
    joined = logits(model, hidden) if blocks[-1].kind is BlockKind.HEAD else hidden[0, 0, :, :0]
    scores = joined.split([len(trace.ids) for trace in traces])
    return [
        Reference(
            np.array(trace.ids, np.int32),
            torch.cat(trace.hidden)[:, 0].cpu().numpy(),
            rows.cpu().numpy(),
            trace.tensors,
        )
        for trace, rows in zip(traces, scores, strict=True)
    ]


class _StepTrace:
    """The recorded activations of one step, and the prompt that fills its KV caches."""

    def __init__(self, model: SimulatedModel, prompt: Sequence[int], step: Step) -> None:
        self.step, self.ids = step, [prompt[token] for token in step.tokens]
        self.context = ForwardContext(model, self.ids)
        self.prompt_context = ForwardContext(model, prompt)
        self.prompt_hidden, embedded = model.embed([prompt, self.ids])
        self.hidden = [embedded]  # [1, 1, T, C] before each layer, and after the last
        self.tensors: dict[str, Array] = {}  # the other inputs and outputs, by LAYER.NAME


def _trace_layer(block: Simulation, layer: int, hidden: Tensor, trace: _StepTrace) -> Tensor:
    """Run the prompt and then the step, [1, 1, T, C], through a layer."""
    spec, step, stored = trace.context.spec, trace.step, block.block
    carried, given = spec.layer_kinds[layer].carried, trace.prompt_context.inputs(layer)
    sides = side_inputs(spec, layer, trace.prompt_hidden, offset=step.start, given=given)
    trace.prompt_hidden, *outputs = block(trace.prompt_hidden, *sides)
    trace.prompt_context.keep(layer, outputs)
    after_prompt = tuple(map(updated, carried, empty_past(spec, layer, hidden), outputs))

    given = trace.context.inputs(layer)
    given["real"] = torch.from_numpy(step.real)[None, None, :, None]
    inputs = hidden, *_step_inputs(spec, layer, step, after_prompt, hidden, given)
    output, *updates = block(*inputs)
    if spec.layer_kinds[layer].find(Experts):
        other = Simulation(_with_ties_reversed(stored), hidden.device)(*inputs)[0]
        given[TIE_ERROR] = ((other - output).square().sum(-1) / output.square().sum(-1))[0, 0]
    trace.context.keep(layer, updates)
    trace.hidden.append(output)

    for tensor, past, update in zip(carried, after_prompt, updates, strict=True):
        given |= {tensor.name: past, tensor.output: update}
    for name in spec.lora_shapes(layer):
        trace.tensors[f"{layer}.{name}"] = stored.encodings[name].dequantize(
            stored.weights[name].data
        )
    trace.tensors |= {f"{layer}.{name}": values.cpu().numpy() for name, values in given.items()}
    return output


def _with_ties_reversed(block: QuantizedBlock) -> QuantizedBlock:
    ops = (
        replace(op, args=(*op.args, _NEAR_TIE)) if op.target == "route" else op for op in block.ops
    )
    return replace(block, ops=tuple(ops))


def _step_inputs(
    spec: ModelSpec,
    layer: int,
    step: Step,
    after_prompt: Sequence[Tensor],
    like: Tensor,
    given: Mapping[str, Tensor],
) -> tuple[Tensor, ...]:
    """Make a layer's other inputs, with each cache's slots filled from the prompt's tokens."""
    slots = torch.from_numpy(step.slots).to(like.device)
    past = tuple(
        tensor.index_select(declared.axis, slots) if declared.carry is Carry.APPEND else tensor
        for declared, tensor in zip(spec.layer_kinds[layer].carried, after_prompt, strict=True)
    )
    mask = torch.from_numpy(~step.mask(spec.sliding_windows[layer]))[None, None] * MASKED
    angles = torch.from_numpy(step.angles(spec))
    return layer_inputs(spec, layer, mask, (angles.cos(), angles.sin()), past, like, given)


def _adapted(model: SimulatedModel, index: int) -> QuantizedBlock:
    """Apply to each linear the first adapter that changes it, so that every LoRA op is tested."""
    block = base = model.model.block(index)
    for number in reversed(range(model.adapters)):
        integers = model.model.lora(index, number)
        changed = {
            name.partition(".")[0]
            for name, array in integers.items()
            if name.endswith("lora_b") and (array != base.weights[name].data).any()
        }
        # The graph has one strength for all its linears.
        applied = [
            n for n in integers if n.partition(".")[0] in changed or n.endswith(LORA_STRENGTH)
        ]
        block = block.with_adapter({name: integers[name] for name in applied})
    return block
