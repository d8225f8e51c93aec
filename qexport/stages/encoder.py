"""Verify the vision encoder's binary on one tile, against the simulation."""

from dataclasses import dataclass
from typing import Any

from qexport.evaluate import gates
from qexport.genie.interface import PIXELS, Split, Variant
from qexport.report.results import GraphCheck
from qexport.stages.lower import Lowered
from qexport.stages.vision import QuantizedVision


@dataclass(frozen=True)
class EncoderVerifier:
    vision: QuantizedVision

    @property
    def key(self) -> str:
        return self.vision.digest

    def measure(self, session: Any, lowered: Lowered, variant: Variant) -> dict[str, float]:
        from safetensors.numpy import load_file

        from qexport.ir.block import Encoding
        from qexport.qnn.emulator import decibels_by_token, on_one_core

        ports = lowered.interface(variant.graph_name(lowered.split))
        pixels = Encoding(**ports["inputs"][PIXELS]["encoding"])
        probe = load_file(self.vision.probe)
        with on_one_core():
            results = session.run(
                list(ports["outputs"]), {PIXELS: pixels.quantize(probe["pixels"])}
            )
        ratios = {}
        for number, (name, port) in enumerate(ports["outputs"].items()):
            encoding, wanted = Encoding(**port["encoding"]), probe["features"][:, number]
            got = encoding.dequantize(results[number]).reshape(wanted.shape)
            ratios[name] = decibels_by_token(got, wanted, encoding.scale)
        return ratios

    def judge(
        self, soc: str, split: Split, variant: Variant, ratios: dict[str, float]
    ) -> GraphCheck:
        worst, limit = (
            min(ratios, key=ratios.__getitem__),
            gates.least_decibels(len(split.blocks)),
        )
        return GraphCheck(soc, variant.graph_name(split), worst, ratios[worst], limit)
