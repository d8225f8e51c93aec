"""The torchao Quantizer: which tensors get which encodings on Qualcomm's NPU.

Only ops that compute get an observer. An op that moves values keeps its input's encoding, and an
encoding that follows from another is derived from it, so neither costs any calibration time.
"""

import math
from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import (
    DerivedQuantizationSpec,
    QuantizationSpec,
    QuantizationSpecBase,
    Quantizer,
    SharedQuantizationSpec,
    annotate_input_qspec_map,
    annotate_output_qspec,
)

from qexport.config.recipe import Recipe
from qexport.ir.block import MASK_MARGIN, MOVES, WITH_FLOAT16_STATE, Encoding
from qexport.ir.flatten import op_name
from qexport.model.network import ADDED_FEATURES
from qexport.model.spec import HEAD, LORA_STRENGTH
from qexport.model.sublayers.attention import Attention
from qexport.model.sublayers.declarations import TOKEN_INPUT, Carry, Sublayer
from qexport.model.sublayers.experts import Experts
from qexport.quantize.pt2e.observers import (
    ACTIVATION_OBSERVERS,
    CacheObserver,
    ChannelScales,
    FixedObserver,
    MinMaxObserver,
    qparams,
)

_DTYPES = {8: torch.uint8, 16: torch.uint16}

VISION_HEADROOM = 2.0  # a few patches of an unseen picture go far past what a dozen pictures showed
_MORE_FOR_LOGITS = 1.6  # times the headroom, since their range comes from a sample of the tokens
_ROTARY_HEADROOM = math.sqrt(2)  # the most by which rotating a pair can grow either value
_SMALLEST_LORA_RANGE = 1e-4  # an untrained adapter is all zeros, which no encoding can describe
DECLARED = "qexport_tensor"  # in the `meta` of a layer's input, its TensorSpec
SUBLAYERS = "qexport_sublayers"  # in the `meta` of a layer's first input, its sublayers


class HtpQuantizer(Quantizer):  # type: ignore[misc]
    """Annotates the embedding, a decoder block or the head, as the YAML's `quantizer` says."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe

    @property
    def headroom(self) -> float:
        """Text unlike the calibration's goes past its range, and at 16 bits clipping costs far
        more than a slightly wider step does."""
        return self.recipe.activations.headroom

    def annotate(self, model: GraphModule) -> GraphModule:
        for node in model.graph.nodes:
            if (spec := self._output_spec(node)) is not None:
                annotate_output_qspec(node, spec)
            if op_name(node) == "embedding" and not self.recipe.embedding_by_row:
                # The residual stream is 16-bit whatever the table is.
                widened = _derived(node.all_input_nodes[:1], _as_16_bits)
                annotate_input_qspec_map(next(iter(node.users)), node, widened)
        for node in model.graph.find_nodes(op="placeholder"):
            if DECLARED in node.meta and node.meta[DECLARED].carry is Carry.SLIDE:
                # One observer for the old rows, the new ones and so their concatenation.
                annotate_output_qspec(node, self.observed())
                new_rows = next(iter(node.users)).all_input_nodes[1]
                annotate_output_qspec(new_rows, SharedQuantizationSpec(node))
        for sublayer in model.graph.find_nodes(op="placeholder")[0].meta.get(SUBLAYERS, ()):
            annotate_sublayer(sublayer, self, model)
        return model

    def validate(self, model: GraphModule) -> None:
        """Check nothing, since `flatten` refuses a converted graph that has a float tensor."""

    def _output_spec(self, node: Node) -> QuantizationSpecBase | None:
        name = op_name(node)
        if name == "get_attr":
            consumer = op_name(next(iter(node.users)))
            if str(node.target).endswith(LORA_STRENGTH):
                return _spec(FixedObserver, scale=1 / 65535, zero_point=0)
            if ".lora_" in str(node.target):  # a product's second operand must be symmetric
                return _spec(MinMaxObserver, symmetric=True, below=_SMALLEST_LORA_RANGE)
            if consumer in ("linear", "patch_linear", "expert_linear") or (
                consumer == "embedding" and self.recipe.embedding_by_row
            ):
                return QuantizationSpec(torch.int8, ChannelScales.with_args())
            bits = self.recipe.embedding.bits if consumer == "embedding" else 16
            # The compiler takes a LayerNorm's gain only if it is symmetric.
            return _spec(MinMaxObserver, bits, symmetric=consumer == "layer_norm")
        if name == "placeholder":
            if DECLARED in node.meta and (fixed := node.meta[DECLARED].encoding) and node.users:
                return _spec(FixedObserver, scale=fixed[0], zero_point=fixed[1])
            if node.name == ADDED_FEATURES:
                return self.observed(headroom=VISION_HEADROOM)
            # These have an earlier block's encodings, which are set for each layer.
            if DECLARED in node.meta and node.meta[DECLARED].kv_source_layer is not None:
                return _spec(FixedObserver, self.recipe.kv_cache.width)
            return _spec(FixedObserver) if node.name in ("hidden", "pixels", TOKEN_INPUT) else None
        if name in WITH_FLOAT16_STATE:
            return None
        if name == "getitem" and op_name(node.all_input_nodes[0]) in WITH_FLOAT16_STATE:
            return self.observed() if node.args[1] == 0 else None
        if name == "embedding":
            by_row, table = self.recipe.embedding_by_row, node.all_input_nodes[0]
            return _spec(MinMaxObserver) if by_row else SharedQuantizationSpec(table)
        constants = [str(read.target) for read in node.all_input_nodes if read.op == "get_attr"]
        if constants in ([f"{HEAD}.weight"], ["soft_cap.span"], ["soft_cap.cap"]):
            return self.observed(headroom=_MORE_FOR_LOGITS * self.headroom)
        if any(".lora_" in constant for constant in constants):
            return self.observed(below=_SMALLEST_LORA_RANGE)
        if name in ("masked_softmax", "softmax", "sigmoid", "route"):
            return _spec(FixedObserver, scale=1 / 65536, zero_point=0)
        return None if name in MOVES or name in ("getitem", "output") else self.observed()

    def observed(
        self,
        bits: int = 16,
        symmetric: bool = False,
        headroom: float | None = None,
        below: float = 0,
    ) -> QuantizationSpec:
        observer = ACTIVATION_OBSERVERS[self.recipe.activations.observer]
        return _spec(
            observer, bits, symmetric=symmetric, headroom=headroom or self.headroom, below=below
        )


@singledispatch
def annotate_sublayer(sublayer: Sublayer, quantizer: HtpQuantizer, model: GraphModule) -> None:
    """Override the default annotations of a sublayer's nodes, in its layer's graph."""


def _annotate_rotary(quantizer: HtpQuantizer, model: GraphModule) -> None:
    """Bound RoPE's values for every position, not just those that calibration reached."""
    for joined in _ops_in(model, "rotary", "cat"):
        sums = joined.all_input_nodes
        products = [product for total in sums for product in total.all_input_nodes]
        source = _rope_input(joined)
        annotate_output_qspec(source, quantizer.observed(symmetric=True, headroom=_ROTARY_HEADROOM))
        for node in products + sums:
            annotate_output_qspec(node, _derived([source], lambda same: same))


@annotate_sublayer.register
def _annotate_attention(attention: Attention, quantizer: HtpQuantizer, model: GraphModule) -> None:
    _annotate_rotary(quantizer, model)
    inputs = {node.name: node for node in model.graph.find_nodes(op="placeholder")}
    _, key, value = model.graph.output_node().all_input_nodes
    bits = quantizer.recipe.kv_cache.width
    # The observer sees new keys as [1, H, T, D], and new values as [1, T, H, D].
    caches = (key, inputs["past_key"], 2), (value, inputs["past_value"], 1)
    for new, past, token_axis in caches if attention.kv_source_layer is None else ():
        # One observer for the past, the new tokens and so their concatenation.
        producer = new.all_input_nodes[0]
        if bits == 8:
            annotate_output_qspec(past, _spec(CacheObserver, bits, token_axis=token_axis))
            annotate_input_qspec_map(new, producer, SharedQuantizationSpec(past))
        else:
            wide = quantizer.observed(symmetric=True, headroom=_ROTARY_HEADROOM)
            annotate_output_qspec(past, wide)
            source = computed_by(producer)
            source = _rope_input(source) if op_name(source) == "cat" else source
            annotate_output_qspec(source, SharedQuantizationSpec(past))

    for softmax in inputs["mask"].users:
        annotate_output_qspec(softmax.all_input_nodes[0], quantizer.observed(below=MASK_MARGIN))

    first, *others = _ops_in(model, "attention", "cat")[-1].all_input_nodes
    for group in others:
        annotate_output_qspec(group, SharedQuantizationSpec(first))


@annotate_sublayer.register
def _annotate_experts(experts: Experts, quantizer: HtpQuantizer, model: GraphModule) -> None:
    """Lowering negates some slots, and a slot of zeros must stay zero (see lower/experts.py)."""
    (total,) = (node for node in model.graph.nodes if op_name(node) == "sum_slots")
    down = total.all_input_nodes[0]
    for node in (down.all_input_nodes[0], down):
        annotate_output_qspec(node, quantizer.observed(symmetric=True))
    annotate_output_qspec(total, SharedQuantizationSpec(down))  # so partial sums are exact


def _as_16_bits(encoding: Encoding) -> Encoding:
    """Give the same range, with every old value still exact."""
    steps = 1 << 16 - encoding.bits
    return Encoding(16, encoding.scale / steps, encoding.zero_point * steps)


def _spec(observer: Any, bits: int = 16, **options: object) -> QuantizationSpec:
    return QuantizationSpec(_DTYPES[bits], observer.with_args(**options))


def _derived(source: list[Node], rule: Callable[[Encoding], Encoding]) -> DerivedQuantizationSpec:
    def derive(observers: Sequence[FixedObserver]) -> tuple[Tensor, Tensor]:
        return qparams(rule(observers[0].encoding()))

    return DerivedQuantizationSpec(source, derive, torch.uint16, 0, 65535, torch.per_tensor_affine)


def computed_by(node: Node) -> Node:
    """Find the op whose values a chain of reshapes and splits only moves."""
    while op_name(node) in (MOVES | {"getitem"}) - {"cat"}:
        node = node.all_input_nodes[0]
    return node


def _rope_input(joined: Node) -> Node:
    """Walk from RoPE's closing concatenation back to the op that computed its input."""
    product = joined.all_input_nodes[0].all_input_nodes[0]
    return computed_by(product.all_input_nodes[0])


def _ops_in(model: GraphModule, module: str, op: str) -> list[Node]:
    return [
        node
        for node in model.graph.nodes
        if op_name(node) == op
        and any(path == module for path, _ in node.meta["nn_module_stack"].values())
    ]
