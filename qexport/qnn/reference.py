"""The simulation's values for the sample prompt, which the compiled graphs must reproduce."""

from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import load_file

from qexport.ir.block import Array, save_arrays


@dataclass(frozen=True)
class Reference:
    ids: Array  # [T]
    hidden: Array  # [layers + 1, T, C]: what enters each layer, and the head
    keys: Array  # [layers, H, 1, T, D]
    values: Array  # [layers, H, 1, T, D]
    logits: Array  # [T, vocabulary]

    def save(self, file: Path) -> None:
        save_arrays(file, vars(self))

    @classmethod
    def load(cls, file: Path) -> "Reference":
        return cls(**load_file(file))
