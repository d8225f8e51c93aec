"""Runs an embedding model on the host: as transformers has it, or as it was quantized."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from qexport.ir import simulate
from qexport.ir.block import QuantizedBlock
from qexport.kernels.parallel import map_parts
from qexport.model.embedder import EmbedderSpec, EncoderSpec
from qexport.model.sublayers.modules import MASKED
from qexport.runtime import inputs

Texts = Sequence[Sequence[int]]
_BATCH_TOKENS = 256  # a batch scores each token against all its texts' tokens
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class TextBatch:
    """Some texts, concatenated along the token axis. A mask keeps them apart."""

    spec: EmbedderSpec
    texts: Texts

    @cached_property
    def ids(self) -> Tensor:
        return torch.tensor([token for text in self.texts for token in text])

    @cached_property
    def positions(self) -> Tensor:
        return torch.cat([torch.arange(len(text)) for text in self.texts])

    @cached_property
    def _owners(self) -> Tensor:
        return (self.positions == 0).cumsum(0) - 1

    @property
    def shares(self) -> Tensor:
        """Give each token's share of each text's vector, [1, 1, texts, T]."""
        is_pooled = {
            "mean": self.positions >= 0,
            "cls": self.positions == 0,
            "lasttoken": self.positions.roll(-1) == 0,
        }[self.spec.pooling.mode]
        chosen = is_pooled & (self._owners == torch.arange(len(self.texts))[:, None])
        return (chosen / chosen.sum(1, keepdim=True))[None, None]

    def layer_inputs(self, layer: int, like: Tensor) -> tuple[Tensor, ...]:
        """Make a layer's inputs other than the hidden state."""
        body, is_hidden = self.spec.body, self._owners[:, None] != self._owners
        if isinstance(body, EncoderSpec):
            return ((is_hidden * MASKED)[None, None],)
        mask = ((is_hidden | (self.positions[:, None] < self.positions)) * MASKED)[None, None]
        tables, past = (
            inputs.rope_tables(body, self.positions),
            inputs.empty_past(body, layer, like),
        )
        return inputs.layer_inputs(body, layer, mask, tables, past, like)


def batches(spec: EmbedderSpec, texts: Texts) -> list[TextBatch]:
    """Group consecutive texts."""
    groups: list[list[Sequence[int]]] = []
    for text in texts:
        if not groups or sum(map(len, groups[-1])) + len(text) > _BATCH_TOKENS:
            groups.append([])
        groups[-1].append(text)
    return [TextBatch(spec, group) for group in groups]


class SimulatedEmbedder:
    """Holds one block in memory at a time, unless it is told to keep them for the next texts."""

    def __init__(self, spec: EmbedderSpec, folders: Sequence[Path], keeps: bool = False) -> None:
        self.spec, self._folders, self._keeps = spec, folders, keeps
        self._kept: dict[int, Callable[..., Sequence[Tensor]]] = {}

    def _block(self, index: int) -> Callable[..., Sequence[Tensor]]:
        if index in self._kept:
            return self._kept[index]
        block = QuantizedBlock.load(self._folders[index])
        run: Callable[..., Sequence[Tensor]]
        if index or isinstance(self.spec.body, EncoderSpec):
            run = simulate.Simulation(block, _CPU)
        else:  # which dequantizes only the rows that it needs

            def run(ids: Tensor, _: Tensor) -> Sequence[Tensor]:
                return (simulate.embed(block, ids[0], _CPU),)

        return self._kept.setdefault(index, run) if self._keeps else run

    def embedded(self, grouped: Sequence[TextBatch]) -> list[Tensor]:
        stem = self._block(0)
        return [stem(batch.ids[None], batch.positions[None])[0] for batch in grouped]

    @torch.no_grad()
    def last_hidden(self, texts: Texts) -> list[tuple[TextBatch, Tensor]]:
        """Run the texts through the layers."""
        grouped = batches(self.spec, texts)
        hidden = self.embedded(grouped)
        for layer, part in enumerate(self.spec.layers):
            arguments = [
                (x, *b.layer_inputs(layer, x)) for b, x in zip(grouped, hidden, strict=True)
            ]
            hidden = _first_outputs(self._block(part.index), arguments)
        return list(zip(grouped, hidden, strict=True))

    @torch.no_grad()
    def __call__(self, texts: Texts) -> Tensor:
        """Return the texts' vectors, [texts, size]."""
        arguments = [(x, batch.shares) for batch, x in self.last_hidden(texts)]
        pooled = _first_outputs(self._block(self.spec.blocks[-1].index), arguments)
        return torch.cat(pooled, 2)[0, 0]


def _first_outputs(
    block: Callable[..., Sequence[Tensor]], arguments: Sequence[Sequence[Tensor]]
) -> list[Tensor]:
    return list(map_parts(lambda each: block(*each)[0], arguments, _CPU))


class FloatEmbedder:
    """transformers' own model, with the pooling written out. It shares no code with the blocks."""

    def __init__(
        self, spec: EmbedderSpec, folder: Path, dense: Sequence[Mapping[str, Tensor]]
    ) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._model = transformers.AutoModel.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
        ).requires_grad_(False)
        self._pooling, self._dense = spec.pooling, dense

    @torch.no_grad()
    def __call__(self, texts: Texts) -> Tensor:
        """Return the texts' vectors, [texts, size]."""
        vectors = torch.stack(list(map_parts(self._pooled, texts, _CPU)))
        for layer, weights in zip(self._pooling.dense, self._dense, strict=True):
            vectors = vectors @ weights["linear.weight"].T + weights.get("linear.bias", 0)
            vectors = vectors.tanh() if layer.has_tanh else vectors
        return torch.nn.functional.normalize(vectors) if self._pooling.normalizes else vectors

    def _pooled(self, ids: Sequence[int]) -> Tensor:
        rows: Tensor = self._model(input_ids=torch.tensor([ids])).last_hidden_state[0]
        return {"mean": rows.mean(0), "cls": rows[0], "lasttoken": rows[-1]}[self._pooling.mode]
