"""A lowered layer, with its attention regrouped, against the simulation of the block as stored."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from qexport.config.rules import Format
from qexport.errors import CompilerError
from qexport.genie.interface import Role, Split, Variant
from qexport.ir.block import MASK_MARGIN, Encoding
from qexport.ir.simulate import Simulation
from qexport.lower import ops, split
from qexport.qnn.compiler import session_options
from qexport.qnn.cycles import simulate_step
from qexport.runtime.inputs import advance, side_inputs
from tests.helpers import no_forward_context
from tests.lower.runtime import CPU, run_onnx
from tests.support.quantization import convert_first_layer

CONTEXT = 24
RECIPES = {
    "llama3": (Format(8), 8),  # biases
    "qwen2": (Format(4), 16),  # one KV head
    "mistral": (Format(4), 8),  # a KV head for each query head
    "phi3": (Format(4, 32), 8),  # RoPE on a part of each head
    "gemma3": (Format(4, 16), 16),  # norms on Q and K, two RoPEs, GELU
}
INPUTS = [
    "residual_stream_1",
    "attention_mask",
    "position_ids_cos",
    "position_ids_sin",
    "past_key_0_in",
    "past_value_0_in",
]
OUTPUTS = ["residual_stream_2", "past_key_0_out", "past_value_0_out"]


@pytest.fixture(scope="module")
def layer(checkpoint):
    @functools.cache
    def converted(family):
        spec, _, hidden, block, _ = convert_first_layer(checkpoint(family), *RECIPES[family])
        return spec, hidden, block

    return converted


def lower(spec, block, tokens, context, folder):
    variant = Variant(Role.PREFILL if tokens > 1 else Role.DECODE, tokens, context)
    interfaces = split.lower_split(
        lambda _: block, spec, Split(2, 3, spec.layers[:1]), [variant], folder
    )
    ((name, interface),) = interfaces.items()
    return folder / f"{name}.onnx", interface


def worst_decibels(spec, hidden, block, tokens, folder):
    """Of the outputs of the step that fills the context."""
    simulation, step = Simulation(block, CPU), hidden[:, :, CONTEXT - tokens : CONTEXT]
    _, past = advance(
        simulation, spec, 0, hidden[:, :, : CONTEXT - tokens], no_forward_context(spec)
    )
    inputs = (step, *side_inputs(spec, 0, step, past))
    file, interface = lower(spec, block, tokens, CONTEXT, folder)
    feed = {}
    for name, tensor in zip(INPUTS, inputs, strict=True):
        port = interface["inputs"][name]
        feed[name] = Encoding(**port["encoding"]).quantize(tensor.numpy()).reshape(port["shape"])
    integers, ratios = run_onnx(file, feed), []
    for name, wanted in zip(OUTPUTS, simulation(*inputs), strict=True):
        port = interface["outputs"][name]
        assert list(integers[name].shape) == port["shape"]
        noise = Encoding(**port["encoding"]).dequantize(integers[name]) - wanted.numpy()
        ratios.append(np.square(noise).sum() / wanted.square().sum().item())
    return -10 * np.log10(max(ratios) + 1e-12)


@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("family", RECIPES)
def test_a_layer_computes_what_was_simulated(layer, family, tokens, tmp_path):
    assert worst_decibels(*layer(family), tokens, tmp_path) > 50


@pytest.mark.parametrize("tokens", [1, 8])
def test_heads_in_the_wrong_order_would_be_noticed(layer, tokens, tmp_path, monkeypatch):
    regroup = split.regroup_attention

    def reversed_heads(*arguments):
        block = regroup(*arguments)
        join = [op for op in block.ops if op.target == "cat"][-1]
        wrong = replace(join, args=(join.args[0][::-1], join.args[1]))
        return replace(block, ops=tuple(wrong if op is join else op for op in block.ops))

    monkeypatch.setattr(split, "regroup_attention", reversed_heads)
    assert worst_decibels(*layer("llama3"), tokens, tmp_path) < 10


def test_the_scores_encoding_has_room_for_a_hidden_token(layer):
    spec, hidden, block = layer("llama3")
    names = tuple(op.args[0] for op in block.ops if op.target == "masked_softmax")
    assert len(names) == spec.num_key_value_heads
    found = Simulation(replace(block, outputs=names), CPU)(hidden, *side_inputs(spec, 0, hidden))
    for name, scores in zip(names, found, strict=True):
        encoding = block.encodings[name]
        assert -encoding.zero_point * encoding.scale <= scores.min() - MASK_MARGIN


@pytest.fixture(scope="module")
def child():
    """A process for Qualcomm's libraries."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *call: pool.submit(*call).result()


def npu_ops(file, soc_model):
    """The compiler's text dump of the graph that it made."""
    os.chdir(file.parent)
    profile = {"profiling_level": "optrace", "profiling_file_path": "profile.csv"}
    options = session_options(file.parent.name, soc_model, 8, file.parent, **profile)
    onnxruntime.InferenceSession(file.name, options, enable_fallback=False)
    (schematic,) = file.parent.glob("*_schematic.bin")
    return schematic.read_text().partition("BEGIN:graph_after_optimization")[2]


@pytest.mark.parametrize(
    ("soc_model", "tokens", "margin", "fused"),
    [
        (69, 1, MASK_MARGIN, True),
        (69, 32, MASK_MARGIN, True),
        (39, 32, MASK_MARGIN, True),
        (69, 32, 5, False),
    ],
)
def test_the_compiler_fuses_the_masked_softmax(
    layer, child, tmp_path_factory, monkeypatch, soc_model, tokens, margin, fused
):
    monkeypatch.setattr(ops, "MASK_MARGIN", margin)
    spec, _, block = layer("llama3")
    file, _ = lower(spec, block, tokens, 256, tmp_path_factory.mktemp("graph"))
    assert ("q::MaskedSoftmax" in child(npu_ops, file, soc_model)) == fused


def test_the_cycle_simulator_reads_the_weights_and_the_cache(layer, child, tmp_path):
    spec, _, block = layer("llama3")
    steps = []
    for context in (256, 4096):
        file, _ = lower(spec, block, 1, context, tmp_path)
        steps.append(child(simulate_step, file, 52))
        cache = 2 * spec.num_key_value_heads * spec.head_dim * context
        assert steps[-1].read_bytes > spec.layer_parameters + cache
    assert 0 < steps[0].microseconds < steps[1].microseconds
    with pytest.raises(CompilerError, match="no cycle simulator for soc_model 69"):
        child(simulate_step, file, 69)


@pytest.mark.parametrize("family", ["llama3", "phi3"])
def test_the_provider_has_few_initializers_to_search_and_short_names(layer, tmp_path, family):
    spec, _, block = layer(family)
    file, _ = lower(spec, block, 8, CONTEXT, tmp_path)
    graph = onnx.load(file).graph
    assert max(len(tensor.name) for tensor in graph.initializer) <= 15  # a C++ string holds these
    quantizers = [node for node in graph.node if node.op_type.lower().endswith("quantizelinear")]
    zero_points = {node.input[2] for node in quantizers}
    values = [
        (tensor.data_type, *tensor.dims, tensor.raw_data)
        for tensor in graph.initializer
        if tensor.name in zero_points
    ]
    assert len(set(values)) == len(values) > 10
