"""The ops of a mixture of experts, which compute only the experts that each token chose.

`shares` is [1, 1, T, experts]. A token's slots are its experts in the order of their shares.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from qexport.kernels.matmul import linear

_choices = ContextVar[list[Tensor] | None]("choices", default=None)


@contextlib.contextmanager
def recorded_choices() -> Iterator[list[Tensor]]:
    """Collect the experts that this thread's routers choose, each [1, 1, T, chosen] and sorted."""
    token = _choices.set(found := list[Tensor]())
    try:
        yield found
    finally:
        _choices.reset(token)


def route(weights: Tensor, scores: Tensor, chosen: int, normalizes: bool, tie: float = 0) -> Tensor:
    """Keep the weights of the experts with the highest scores, and set the others to 0.

    With `tie`, the last choice goes to the runner-up if that is within so many standard deviations.
    """
    best, indices = scores.topk(chosen + bool(tie))
    if tie:
        is_near = best[..., -2] - best[..., -1] < tie * scores.std(-1)
        indices[..., -2] = indices[..., -1].where(is_near, indices[..., -2])
        indices = indices[..., :chosen]
    if (found := _choices.get()) is not None:
        found.append(indices.sort().values)
    kept = weights.gather(-1, indices)
    kept = kept / kept.sum(-1, keepdim=True).clamp(min=1e-20) if normalizes else kept
    return torch.zeros_like(weights).scatter(-1, indices, kept)


def routed(
    apply: Callable[[int, Tensor], Tensor], inputs: int, x: Tensor, shares: Tensor, chosen: int
) -> Tensor:
    """Fill each slot with `apply(expert, rows)`. `x` has `inputs` channels, or so many a slot."""
    experts, rows = shares.topk(chosen).indices.flatten(), x.reshape(-1, inputs)
    order = experts.argsort(stable=True)
    sources = (order if len(rows) == len(order) else order // chosen).split(
        experts.bincount().tolist()
    )
    results = [apply(expert, rows[own]) for expert, own in enumerate(sources) if len(own)]
    return torch.cat(results)[order.argsort()].view(*x.shape[:-1], -1)


def expert_linear(x: Tensor, weight: Tensor, shares: Tensor, chosen: int) -> Tensor:
    """Apply each slot's part of `weight`, [experts x outputs, inputs]."""
    parts = weight.chunk(shares.shape[-1])
    return routed(lambda n, rows: linear(rows, parts[n]), weight.shape[1], x, shares, chosen)


def _apart(slots: Tensor, chosen: int) -> Tensor:
    return slots.reshape(*slots.shape[:-1], chosen, -1)


def times_shares(slots: Tensor, shares: Tensor, chosen: int) -> Tensor:
    return (_apart(slots, chosen) * shares.topk(chosen).values[..., None]).flatten(-2)


def by_expert(slots: Tensor, shares: Tensor, chosen: int) -> Tensor:
    """Put each slot's values in its expert's place: [T, experts x width]."""
    values, experts = _apart(slots, chosen)[0, 0], shares[0, 0].topk(chosen).indices
    placed = values.new_zeros(len(values), shares.shape[-1], values.shape[-1])
    return placed.scatter_(1, experts[..., None].expand_as(values), values).flatten(1)


def sum_slots(slots: Tensor, chosen: int) -> Tensor:
    return _apart(slots, chosen).sum(-2)


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    function.__name__: function for function in (route, expert_linear, times_shares, sum_slots)
}
# PT2E must see each as one op, whose arithmetic the lowering arranges for the NPU.
for _name, _signature in {
    "route": "Tensor weights, Tensor scores, int chosen, bool normalizes",
    "expert_linear": "Tensor x, Tensor weight, Tensor shares, int chosen",
    "times_shares": "Tensor slots, Tensor shares, int chosen",
    "sum_slots": "Tensor slots, int chosen",
}.items():
    torch.library.define(f"qexport::{_name}", f"({_signature}) -> Tensor")
    torch.library.impl(f"qexport::{_name}", "default", FUNCTIONS[_name])
torch.library.register_fake(
    "qexport::expert_linear",
    lambda x, weight, shares, k: x.new_empty(*x.shape[:-1], k * len(weight) // shares.shape[-1]),
)


def call(name: str, *arguments: Any) -> Tensor:
    """Use the registered op only in an export, since it has no gradient."""
    function = (
        getattr(torch.ops.qexport, name) if torch.compiler.is_exporting() else FUNCTIONS[name]
    )
    result: Tensor = function(*arguments)
    return result


class ExpertLinear(nn.Module):
    def __init__(self, rows: int, columns: int, chosen: int) -> None:
        super().__init__()
        self.weight, self.chosen = nn.Parameter(torch.empty(rows, columns)), chosen

    def forward(self, x: Tensor, shares: Tensor) -> Tensor:
        return call("expert_linear", x, self.weight, shares, self.chosen)
