"""Declares a mixture of gated MLPs, of which a router chooses a few for each token."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qexport.model.sublayers.declarations import Constant, Sublayer

if TYPE_CHECKING:
    from torch import Tensor, nn

    from qexport.model.sublayers.modules import Weights

ROUTER, GATE, UP, DOWN = "router", "expert_gate_proj", "expert_up_proj", "expert_down_proj"
SHARED = ("gate_proj", "up_proj", "down_proj")
# A small MLP that runs for every token, with the few neurons that would set all slots' range. Its
# third linear gives each neuron its expert's share, and DOWN's side linear ends it.
SIDE = ("side_gate", "side_up", "side_shares")
_CHOICE_OFFSET = "choice_offset"


@dataclass(frozen=True, kw_only=True)
class Experts(Sublayer):
    """The experts' matrices of each kind are one linear, stacked along its outputs.

    So each expert has its own scales. A token's activations have a *slot* for each chosen expert,
    [1, 1, T, chosen x width], and all slots share their encodings.
    """

    name = module = "mlp"
    output_projection = DOWN
    delicate = (ROUTER,)
    input_sensitivity = 3

    stored: str  # the module of transformers' layer that holds `experts`
    count: int
    chosen: int
    inner_size: int  # of one expert
    shared_size: int = 0  # of an expert that every token uses, if there is one
    sigmoid: bool = False  # it gives the experts' weights, in place of a softmax
    has_choice_offset: bool = False  # added to the weights, for the choice alone
    normalizes: bool = True  # the chosen experts' weights sum to 1
    gain: float = 1

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        size, shared = self.hidden_size, (self.shared_size, self.hidden_size)
        shapes = {ROUTER: (self.count, size)}
        shapes |= dict.fromkeys((GATE, UP), (self.count * self.inner_size, size))
        shapes[DOWN] = self.count * size, self.inner_size
        return shapes | dict(
            zip(SHARED, (shared, shared, shared[::-1]), strict=True) if shared[0] else ()
        )

    @property
    def stacked(self) -> dict[str, float]:
        return dict.fromkeys((GATE, UP, DOWN), self.chosen / self.count)

    @property
    def output_projections(self) -> tuple[str, ...]:
        return (DOWN, SHARED[2]) if self.shared_size else (DOWN,)

    @property
    def router_tensors(self) -> list[str]:
        """Name the weights that have a row for each expert, and decide which are chosen."""
        return [f"{ROUTER}.weight", *[f"{_CHOICE_OFFSET}.bias"] * self.has_choice_offset]

    @property
    def ops(self) -> int:
        return 20 + 5 * self.count

    @property
    def constants(self) -> dict[str, Constant]:
        size, inner, module = self.hidden_size, self.inner_size, self.stored
        found = {
            f"{GATE}.weight": Constant(
                f"{module}.experts.gate_up_proj", (self.count, 2 * inner, size)
            ),
            f"{DOWN}.weight": Constant(f"{module}.experts.down_proj", (self.count, size, inner)),
        }
        if self.has_choice_offset:
            found[f"{_CHOICE_OFFSET}.bias"] = Constant(f"{module}.expert_bias", (self.count,))
        return found

    def fold_constants(self, weights: "Weights") -> None:
        for name, half in zip((GATE, UP), weights[f"{GATE}.weight"].chunk(2, 1), strict=True):
            weights[f"{name}.weight"] = half.flatten(0, 1)
        weights[f"{DOWN}.weight"] = weights[f"{DOWN}.weight"].flatten(0, 1).mul_(self.gain)

    def modules(self, mix_keys: bool) -> dict[str, Any]:
        from qexport.model.sublayers.modules import Offset
        from qexport.model.sublayers.routing import ExpertLinear

        made: dict[str, Any] = {
            n: ExpertLinear(*self.linears[n], self.chosen) for n in self.stacked
        }
        return made | ({_CHOICE_OFFSET: Offset(self.count)} if self.has_choice_offset else {})

    def side_modules(self) -> dict[str, Any]:
        from qexport.model.sublayers.modules import SIDE_NEURONS, Linear
        from qexport.model.sublayers.routing import ExpertLinear

        down = ExpertLinear(*self.linears[DOWN], self.chosen)
        down.add_module("side", Linear(self.hidden_size, SIDE_NEURONS))
        inputs = zip(SIDE, (self.hidden_size, self.hidden_size, self.count), strict=True)
        return {DOWN: down} | {name: Linear(SIDE_NEURONS, size) for name, size in inputs}

    def shares(self, block: "nn.Module", x: "Tensor") -> "Tensor":
        """Give each expert's weight, [1, 1, T, experts], which is 0 unless it is chosen."""
        from qexport.model.sublayers.routing import call

        scores = logits = block.get_submodule(ROUTER)(x)
        weights = logits.sigmoid() if self.sigmoid else logits.softmax(-1)
        if self.has_choice_offset:
            scores = block.get_submodule(_CHOICE_OFFSET)(weights)
        return call("route", weights, scores, self.chosen, self.normalizes)

    def inner(
        self, block: "nn.Module", x: "Tensor", tensors: Mapping[str, "Tensor"]
    ) -> tuple["Tensor", ...]:
        """Give the weighted slots, and the shares that tell whose they are."""
        from qexport.model.sublayers.routing import call

        shares = self.shares(block, x)
        slots = _gated(*(block.get_submodule(name)(x, shares) for name in (GATE, UP)))
        return call("times_shares", slots, shares, self.chosen), shares

    def branch(
        self, block: "nn.Module", x: "Tensor", tensors: Mapping[str, "Tensor"]
    ) -> tuple["Tensor", ...]:
        from qexport.model.sublayers.routing import call

        slots, shares = self.inner(block, x, tensors)
        written = call("sum_slots", block.get_submodule(DOWN)(slots, shares), self.chosen)
        if hasattr(block, SIDE[0]):
            gate, up, spread, down = map(block.get_submodule, (*SIDE, f"{DOWN}.side"))
            written = written + down(_gated(gate(x), up(x)) * spread(shares))
        if self.shared_size:
            gate, up, down = map(block.get_submodule, SHARED)
            written = written + down(_gated(gate(x), up(x)))
        return (written,)


def _gated(gate: "Tensor", up: "Tensor") -> "Tensor":
    return gate * gate.sigmoid() * up
