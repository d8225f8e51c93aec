"""Simulates the steps that verification gives to the compiled graphs."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from qexport.ir.block import Array, QuantizedBlock
from qexport.ir.simulate import Simulation
from qexport.model.spec import LORA_STRENGTH, ModelSpec
from qexport.model.sublayers.declarations import Carry
from qexport.model.sublayers.modules import MASKED
from qexport.qnn.reference import Reference, Step
from qexport.runtime.context import ForwardContext
from qexport.runtime.inputs import empty_past, layer_inputs, side_inputs, updated
from qexport.runtime.models import SimulatedModel, logits

_PROMPT_TOKENS = 48


def usable_prompt(model: SimulatedModel, ids: Sequence[int]) -> list[int]:
    """Leave out the tokens whose embedding is zero, or too near it for the first norm to lift.

    Their queries, keys and values are nothing but rounding, which a later norm can raise to full
    size. Two right implementations then disagree, on that token and on all that attend to it.
    """
    (hidden,) = model.embed([ids])
    trained = hidden[0, 0].square().mean(-1) > model.spec.rms_norm_eps / 100
    tokens = list(compress(ids, trained.tolist())) or list(ids)
    return (tokens * 2 if len(tokens) < 2 else tokens)[:_PROMPT_TOKENS]


def simulate_steps(
    model: SimulatedModel, prompt: Sequence[int], steps: Sequence[Step]
) -> list[Reference]:
    spec, ids = model.spec, [[prompt[token] for token in step.tokens] for step in steps]
    prompts = list(model.embed([prompt] * len(steps)))
    hidden = [[embedded] for embedded in model.embed(ids)]
    by_layer: list[dict[str, Array]] = [{} for _ in steps]
    forward_contexts = [(ForwardContext(model, prompt), ForwardContext(model, own)) for own in ids]
    for layer, part in enumerate(spec.layers):
        stored, carried = _adapted(model, part.index), spec.layer_kinds[layer].carried
        block = Simulation(stored, model.device)
        lora = {
            name: stored.encodings[name].dequantize(stored.weights[name].data)
            for name in spec.lora_shapes(layer)
        }
        for n, (step, (prompt_forward_context, forward_context)) in enumerate(
            zip(steps, forward_contexts, strict=True)
        ):
            given = prompt_forward_context.inputs(layer)
            sides = side_inputs(spec, layer, prompts[n], offset=step.start, given=given)
            prompts[n], *outputs = block(prompts[n], *sides)
            prompt_forward_context.keep(layer, outputs)
            after_prompt = tuple(
                map(updated, carried, empty_past(spec, layer, prompts[n]), outputs)
            )
            x, given = hidden[n][-1], forward_context.inputs(layer)
            given["real"] = torch.from_numpy(step.real)[None, None, :, None]
            output, *updates = block(x, *_step_inputs(spec, layer, step, after_prompt, x, given))
            forward_context.keep(layer, updates)
            hidden[n].append(output)
            named = lora | {name: tensor.cpu().numpy() for name, tensor in given.items()}
            for own, past, update in zip(carried, after_prompt, updates, strict=True):
                named |= {own.name: past.cpu().numpy(), own.output: update.cpu().numpy()}
            by_layer[n] |= {f"{layer}.{name}": array for name, array in named.items()}
    scores = logits(model, torch.cat([states[-1] for states in hidden], 2))
    return [
        Reference(
            np.array(own, np.int32), torch.cat(states)[:, 0].cpu().numpy(), rows.cpu().numpy(), more
        )
        for own, states, rows, more in zip(
            ids, hidden, scores.split([len(step) for step in ids]), by_layer, strict=True
        )
    ]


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
        tensor.index_select(own.axis, slots) if own.carry is Carry.APPEND else tensor
        for own, tensor in zip(spec.layer_kinds[layer].carried, after_prompt, strict=True)
    )
    mask = torch.from_numpy(~step.mask(spec.sliding_windows[layer]))[None, None] * MASKED
    angles = torch.from_numpy(step.angles(spec))
    return layer_inputs(spec, layer, mask, (angles.cos(), angles.sin()), past, like, given)


def _adapted(model: SimulatedModel, index: int) -> QuantizedBlock:
    """Apply to each linear the first adapter that changes it, so that no op goes unused."""
    block = base = model.model.block(index)
    for number in reversed(range(model.adapters)):
        integers = model.model.lora(index, number)
        changed = {
            name.partition(".")[0]
            for name, array in integers.items()
            if name.endswith("lora_b") and (array != base.weights[name].data).any()
        }
        # The graph has one strength for all its linears.
        own = [n for n in integers if n.partition(".")[0] in changed or n.endswith(LORA_STRENGTH)]
        block = block.with_adapter({name: integers[name] for name in own})
    return block
