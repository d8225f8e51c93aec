"""The graphs that Genie asks for, and the table of their inputs and outputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import singledispatch

from qexport.genie import qwen_drivers
from qexport.model.embedder import EmbedderSpec
from qexport.model.network import (
    ADDED_FEATURES,
    DECODER,
    DEEPSTACK_PORT,
    EMBEDDER,
    VISION,
    BlockKind,
    BlockSpec,
    Network,
)
from qexport.model.spec import LORA_STRENGTH, ModelSpec
from qexport.model.sublayers.declarations import TOKEN_INPUT, Carry, TensorSpec
from qexport.model.vision import VisionSpec

LORA_ALPHA = "lora_alpha"
# Genie fails on an image encoder whose tensors have other names, and GenieX looks for this file.
ENCODER_GRAPH, PIXELS, FEATURES = "vision_encoder", "pixel_values", "image_features"
ENCODER_FILE = f"{ENCODER_GRAPH}.bin"
# Not hidden_states: from 2.49 on, Genie takes a graph with such an output for one that writes no KV
# cache. It may then skip the graph in prefill, and clear past the end of the cache's memory.
_STREAM = "residual_stream"
GENIEX_WINDOW = 512  # of the only sliding mask that GenieX makes
UNREAD = "unread"  # the role of an input that a runtime insists on, and of the output that keeps it


@dataclass(frozen=True)
class Split:
    """A run of a network's blocks that is compiled as one."""

    number: int  # from 1
    count: int
    blocks: tuple[BlockSpec, ...]
    network: str = DECODER

    @property
    def label(self) -> str:
        return f"{self.number}_of_{self.count}"

    def stage(self, name: str) -> str:
        """Give the stage to report work under. A vision encoder is one stage."""
        return VISION if self.network == VISION else name


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    TILE = "tile"  # one tile of an image, through the vision encoder
    TEXT = "text"  # one text, through an embedding model


@dataclass(frozen=True)
class Variant:
    """The shapes for which a split has a graph."""

    role: Role
    tokens: int  # the number of tokens in one step
    context: int
    # The length of a sliding-window layer's KV cache. If it is set, the new tokens of every layer
    # are written into the cache at an index. If it is None, they are concatenated after the cache.
    sliding_slots: int | None = None
    # GenieX fills no indices, so its graphs always concatenate. They apply any sliding window
    # themselves, and take pictures as its drivers give them.
    for_geniex: bool = False
    short_caches: tuple[int, ...] = ()  # there, the layers whose KV cache is a window long
    switches_experts: bool = False  # its one token reads only the experts that it chooses

    def graph_name(self, split: Split) -> str:
        if self.role is Role.TILE:
            return ENCODER_GRAPH
        if self.role is Role.TEXT:
            return EMBEDDER
        kind = "token" if self.role is Role.DECODE else "prompt"
        return f"{kind}_ar{self.tokens}_cl{self.context}_{split.label}"


def graph_variants(
    spec: ModelSpec,
    prefill_length: int,
    contexts: Sequence[int],
    decode_length: int = 1,
    for_geniex: bool = False,
) -> tuple[Variant, ...]:
    """List the graphs of a split.

    With a prefill of one token, the decode graph reads the prompt too. A decode step has several
    tokens only in speculative decoding. `for_geniex` changes only the graphs that it must.
    """
    steps = [(Role.PREFILL, prefill_length)] * (prefill_length > 1) + [(Role.DECODE, decode_length)]
    slots = sliding_slots(spec, prefill_length, max(contexts))
    if for_geniex and (slots or spec.vision):
        return tuple(Variant(*step, size, for_geniex=True) for size in contexts for step in steps)
    # With a sliding cache that is longer than its graph's context, Genie can give wrong logits.
    return tuple(
        Variant(role, tokens, size, slots and min(slots, size))
        for size in contexts
        for role, tokens in steps
    )


def with_short_caches(
    spec: ModelSpec, variants: Sequence[Variant], splits: Sequence[Split]
) -> tuple[Variant, ...]:
    """Shorten the sliding layers' caches in graphs that are for GenieX alone.

    GenieX mistakes a split's sliding caches for full-length ones if it has no others. So in such a
    split, the first layer keeps a full-length cache.
    """
    if not variants[-1].for_geniex or (spec.sliding_window or math.inf) >= variants[-1].context:
        return tuple(variants)
    owners = [
        next((t.kv_source_layer for t in kind.carried if t.kv_source_layer is not None), layer)
        for layer, kind in enumerate(spec.layer_kinds)
    ]
    short: list[int] = []
    for split in splits:
        layers = [b.layer for b in split.blocks if b.layer is not None and b.layer in owners]
        sliding = [layer for layer in layers if spec.sliding_windows[layer]]
        short += sliding[sliding == layers :]
    users = tuple(layer for layer, owner in enumerate(owners) if owner in short)
    return tuple(replace(variant, short_caches=users) for variant in variants)


def vision_graph(vision: VisionSpec, for_geniex: bool) -> tuple[Split, Variant]:
    """Describe a vision encoder's only graph, which has all its blocks and no context."""
    variant = Variant(Role.TILE, vision.tiling.tokens, 0, for_geniex=for_geniex)
    return Split(1, 1, vision.blocks, VISION), variant


def sliding_slots(spec: ModelSpec, prefill_length: int, context: int) -> int | None:
    """Count a sliding cache's slots; None if the window covers the whole context.

    Genie takes one head size for each cache group. So a model with two head sizes needs a sliding
    group even if its window covers the context.
    """
    if not spec.sliding_window or (spec.sliding_window >= context and len(spec.head_dims) == 1):
        return None
    # Genie keeps the last `window` tokens, and gives each step the first gap that holds it whole.
    # With no such gap it overwrites live tokens in silence. docs/models.md has the measurements.
    spare = min(spec.sliding_window + 3 * prefill_length, 6 * prefill_length)
    return min(math.ceil((spec.sliding_window + spare) / 32) * 32, context)


@dataclass(frozen=True)
class CacheGroup:
    """The layers whose KV caches share a length and a mask, and the names of their tensors."""

    prefix: str
    mask: str
    index: str


FULL = CacheGroup("past_", "attention_mask", "cache_index")
SLIDING = CacheGroup("swa_", "swa_attention_mask", "swa_cache_index")


def layer_cache(spec: ModelSpec, variant: Variant, layer: int) -> tuple[CacheGroup, int]:
    """Give a layer's group, and how many tokens its queries are scored against.

    Genie needs a full-length group. So if every layer slides, the first has a full-length cache
    all the same, and its graph applies the window.
    """
    if layer in variant.short_caches:
        return SLIDING, (spec.sliding_window or 0) + variant.tokens
    stands_in = layer == 0 and None not in spec.sliding_windows
    if variant.sliding_slots and spec.sliding_windows[layer] and not stands_in:
        return SLIDING, variant.sliding_slots
    return FULL, variant.context


def derives_mask(spec: ModelSpec, variant: Variant, layer: int) -> bool:
    """Tell whether a concatenating graph works out a layer's sliding mask from the full one."""
    window = spec.sliding_windows[layer]
    if layer in variant.short_caches:
        return window != GENIEX_WINDOW
    return variant.for_geniex and (window or math.inf) < variant.context


def lora_name(layer: int, parameter: str) -> str:
    linear, _, part = parameter.partition(".")
    return LORA_ALPHA if part == LORA_STRENGTH else f"lora_{layer}_{linear}_{part[-1].upper()}"


@dataclass(frozen=True)
class Port:
    """An input or output of a graph."""

    role: str  # the block's name for it, a LoRA parameter, or "index"
    is_input: bool
    name: str  # by which Genie finds it
    shape: tuple[int, ...]
    tensor: TensorSpec | None = None  # if a sublayer declares it
    rows: tuple[int, ...] = ()  # the order of an output's rows, if it is not the block's


def block_ports(spec: Network, split: Split, variant: Variant, block: BlockSpec) -> list[Port]:
    """List those of a block's inputs and outputs that are also its graph's."""
    return _ports(spec.networks[split.network], split, variant, block)


@singledispatch
def _ports(network: Network, split: Split, variant: Variant, block: BlockSpec) -> list[Port]:
    raise NotImplementedError(f"Genie has no ports for a {network.name} network")


@_ports.register
def _vision_ports(
    vision: VisionSpec, split: Split, variant: Variant, block: BlockSpec
) -> list[Port]:
    if block.kind is BlockKind.EMBEDDING:
        ports = [Port("pixels", True, PIXELS, tuple(vision.tiling.input_shape))]
        if variant.for_geniex:
            written = [Port(UNREAD, True, *each) for each in qwen_drivers.written_inputs(vision)]
            ports += [*written, Port(UNREAD, False, UNREAD, (1, len(written)))]
        return ports
    if block.kind is BlockKind.LAYER:
        return []
    projector, shape = vision.projectors.index(block), (variant.tokens, vision.text_size)
    name = DEEPSTACK_PORT.format(layer=projector - 1) if projector else FEATURES
    rows = qwen_drivers.feature_order(vision) if variant.for_geniex else ()
    return [
        Port("hidden", False, name, shape if vision.tiling.patching else (1, *shape), rows=rows)
    ]


@_ports.register
def _embedder_ports(
    spec: EmbedderSpec, split: Split, variant: Variant, block: BlockSpec
) -> list[Port]:
    if block.kind is BlockKind.HEAD:
        return [Port("hidden", False, "pooled_output", (1, spec.vector_size))]
    names = ("input_ids", "attention_mask", "position_ids", "token_type_ids")
    return [Port(name, True, name, (1, spec.length)) for name in names if block.layer is None]


@_ports.register
def _decoder_ports(spec: ModelSpec, split: Split, variant: Variant, block: BlockSpec) -> list[Port]:
    tokens, inputs, outputs = variant.tokens, [], []
    hidden = (1, tokens, spec.hidden_size)
    # Genie joins splits by matching an output's name to an input's. The name holds the index of
    # the block that reads the tensor.
    if block.kind is BlockKind.EMBEDDING:
        inputs.append(Port("input_ids", True, "input_ids", (1, tokens)))
    elif block == split.blocks[0]:
        name = "inputs_embeds" if split.number == 1 else f"{_STREAM}_{block.index}"
        inputs.append(Port("hidden", True, name, hidden))
    if block.kind is BlockKind.HEAD:
        outputs.append(Port("logits", False, "logits", (1, tokens, spec.vocab_size)))
    elif block == split.blocks[-1]:
        outputs.append(Port("hidden", False, f"{_STREAM}_{block.index + 1}", hidden))
    others = [] if block.layer is None else list(_layer_ports(spec, variant, block.layer))
    return [
        *inputs,
        *(p for p in others if p.is_input),
        *outputs,
        *(p for p in others if not p.is_input),
    ]


def _layer_ports(spec: ModelSpec, variant: Variant, layer: int) -> Iterator[Port]:
    tokens, (group, columns) = variant.tokens, layer_cache(spec, variant, layer)
    past, declared = columns if variant.sliding_slots else columns - tokens, spec.layer_kinds[layer]
    for tensor in declared.tensors:
        owner = layer if tensor.kv_source_layer is None else tensor.kv_source_layer
        name = tensor.port.format(layer=owner, prefix=group.prefix, mask=group.mask)
        shape = tensor.input_shape(tokens, past, columns)
        if tensor.name == "mask" and derives_mask(spec, variant, layer):
            yield Port(tensor.name, True, FULL.mask, (1, 1, tokens, variant.context), tensor)
        elif tensor.name == TOKEN_INPUT:  # one input holds the embeddings of all layers
            yield Port(tensor.name, True, name, (1, tokens, spec.token_table_width), tensor)
        elif tensor.name == ADDED_FEATURES and variant.for_geniex:  # the pictures' rows come first
            yield Port(qwen_drivers.PICTURE_MASK, True, qwen_drivers.PICTURE_MASK, (1, tokens))
            yield Port(tensor.name, True, name, shape[1:], tensor)
        elif tensor.name == ADDED_FEATURES:  # one row per token, which is zero for text tokens
            yield Port(tensor.name, True, name, shape[2:], tensor)
        elif tensor.carry is Carry.STEP:
            yield Port(tensor.name, True, name, shape, tensor)
        else:
            yield Port(tensor.name, True, f"{name}_in", shape, tensor)
        if tensor.carry is not Carry.STEP and tensor.kv_source_layer is None:
            yield Port(tensor.output, False, f"{name}_out", tensor.output_shape(tokens), tensor)
    for parameter, shape in spec.lora_shapes(layer).items():
        yield Port(parameter, True, lora_name(layer, parameter), shape)
    if variant.sliding_slots and any(t.carry is Carry.APPEND for t in declared.tensors):
        yield Port("index", True, group.index, (tokens,))
