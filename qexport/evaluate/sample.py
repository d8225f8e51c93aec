"""Simulates the steps that verification gives to the compiled graphs."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from qexport.evaluate.models import SimulatedModel, logits
from qexport.ir.block import Array, QuantizedBlock
from qexport.ir.simulate import Simulation
from qexport.model.decoder import MASKED
from qexport.model.inputs import side_inputs
from qexport.model.spec import LORA_STRENGTH
from qexport.qnn.reference import Reference, Step

_PROMPT_TOKENS = 48


def usable_prompt(model: SimulatedModel, ids: Sequence[int]) -> list[int]:
    """Less the tokens whose embedding is zero, or too near it for the first norm to lift.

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
    spec = model.spec

    def tensor(array: Array) -> Tensor:
        return torch.from_numpy(array).to(model.device, torch.float32)

    ids = [[prompt[token] for token in step.tokens] for step in steps]
    prompts = list(model.embed([prompt] * len(steps)))
    hidden = [[embedded] for embedded in model.embed(ids)]
    caches: list[list[tuple[Tensor, ...]]] = [[] for _ in steps]
    lora: dict[str, Array] = {}
    for layer, part in enumerate(spec.layers):
        stored = _adapted(model, part.index)
        block = Simulation(stored, model.device)
        for name in spec.lora_shapes(layer):
            lora[f"{layer}.{name}"] = stored.encodings[name].dequantize(stored.weights[name].data)
        for n, step in enumerate(steps):
            sides = side_inputs(spec, layer, prompts[n], offset=step.start)
            prompts[n], keys, values = block(prompts[n], *sides)
            mask = tensor(~step.mask(spec.layer_windows[layer]))[None, None] * MASKED
            angles = torch.from_numpy(step.angles(spec)).to(model.device)
            past = keys[:, :, :, step.slots], values[:, :, step.slots]
            output, *new = block(
                hidden[n][-1], mask, angles.cos().float(), angles.sin().float(), *past
            )
            hidden[n].append(output)
            caches[n].append((keys, values, *new))
    scores = logits(model, torch.cat([states[-1] for states in hidden], 2))
    references = []
    for own_ids, states, cache, own_scores in zip(
        ids, hidden, caches, scores.split([len(step) for step in ids]), strict=True
    ):
        prompt_keys, prompt_values, own_keys, own_values = (
            torch.stack(part).cpu().numpy() for part in zip(*cache, strict=True)
        )
        tokens = torch.tensor(own_ids, dtype=torch.int32).numpy()
        outputs = torch.cat(states)[:, 0].cpu().numpy(), own_scores.cpu().numpy()
        references.append(
            Reference(tokens, *outputs, prompt_keys, prompt_values, own_keys, own_values, lora)
        )
    return references


def _adapted(model: SimulatedModel, index: int) -> QuantizedBlock:
    """Each linear has the first adapter that changes it applied, so that no op goes unused."""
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
