"""Plans the networks besides the decoder. Each is one graph, which runs once for each input."""

from dataclasses import dataclass
from functools import singledispatch

from qexport.config.rules import vision_modules
from qexport.config.schema import Config
from qexport.genie.interface import Split, Variant, vision_graph
from qexport.model.network import Network
from qexport.model.spec import ModelSpec
from qexport.model.vision import VisionSpec
from qexport.plan.estimates import MIB, stored_bytes


@dataclass(frozen=True)
class Encoder:
    """Holds the figures from which an encoder's size, memory and time are estimated."""

    label: str  # in messages and in the report
    split: Split
    variant: Variant
    weight_bytes: int
    products: int  # the multiplications for one input
    quantize_memory: int
    calibration_inputs: int
    evaluation_inputs: int

    @property
    def binary_bytes(self) -> int:
        return self.weight_bytes + self.products // 16_000

    @property
    def compile_memory(self) -> int:
        return 300 * MIB + 5 * self.weight_bytes + self.products // 100

    @property
    def compile_seconds(self) -> float:
        return 1 + 6e-10 * self.products

    @property
    def verify_seconds(self) -> float:
        return 2.1e-9 * self.products


def plan_encoders(spec: ModelSpec, config: Config) -> dict[str, Encoder]:
    others = {name: network for name, network in spec.networks.items() if network is not spec}
    return {name: _plan(network, spec, config) for name, network in others.items()}


@singledispatch
def _plan(network: Network, spec: ModelSpec, config: Config) -> Encoder:
    raise NotImplementedError(f"There are no estimates for a {network.name} network")


@_plan.register
def _plan_vision(vision: VisionSpec, spec: ModelSpec, config: Config) -> Encoder:
    rows, inner, most = vision.rows, vision.inner_size, vision.tiling.most_tiles
    modules = vision_modules(spec, config.quantizer).values()
    two_tiles = 8 * rows * (4 * rows + 8 * inner)  # their scores and activations
    return Encoder(
        "image encoder",
        *vision_graph(vision, config.target.names_geniex),
        weight_bytes=sum(stored_bytes(module, module.format.bits) for module in modules),
        products=vision.products,
        quantize_memory=1024 * MIB + two_tiles + 40 * inner * vision.hidden_size,
        calibration_inputs=12 + most,  # a dozen tiles, and one whole picture
        evaluation_inputs=max(8, 2 * most),
    )
