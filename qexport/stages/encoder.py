"""Verify the image encoder's binary on one tile, against the simulation."""

from dataclasses import dataclass
from typing import Any

from qexport.evaluate import gates
from qexport.execution.events import Meter
from qexport.genie.interface import ENCODER_GRAPH, FEATURES, PIXELS, Split
from qexport.report.results import GraphCheck
from qexport.stages.lower import Lowered
from qexport.stages.tower import PROBE_FILE, QuantizedTower


@dataclass(frozen=True)
class EncoderVerifier:
    tower: QuantizedTower

    @property
    def key(self) -> str:
        return self.tower.digest

    def wait(self, meter: Meter) -> None:
        """Wait for nothing: the simulation's features were stored with the projector."""

    def measure(self, session: Any, lowered: Lowered, variant: object) -> dict[str, float]:
        from safetensors.numpy import load_file

        from qexport.ir.block import Encoding
        from qexport.qnn.emulator import decibels_by_token, on_one_core

        ports = lowered.interface(ENCODER_GRAPH)
        pixels = Encoding(**ports["inputs"][PIXELS]["encoding"])
        features = Encoding(**ports["outputs"][FEATURES]["encoding"])
        probe = load_file(self.tower.folders[-1] / PROBE_FILE)
        with on_one_core():
            (result,) = session.run([FEATURES], {PIXELS: pixels.quantize(probe["pixels"])})
        got = features.dequantize(result)
        return {FEATURES: decibels_by_token(got, probe["features"], features.scale)}

    def judge(
        self, soc: str, split: Split, variant: object, ratios: dict[str, float]
    ) -> GraphCheck:
        limit = gates.least_decibels(len(self.tower.folders))
        return GraphCheck(soc, ENCODER_GRAPH, FEATURES, ratios[FEATURES], limit)
