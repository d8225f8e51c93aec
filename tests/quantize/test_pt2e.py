"""The per-layer recipe: rotation, observers, conversion and the simulation of its result."""

import gc
import weakref
from unittest import mock

import pytest
import torch

from qexport.config.recipe import Recipe
from qexport.config.rules import Format
from qexport.ir import integer_linear, simulate
from qexport.ir.block import QuantizedBlock
from qexport.ir.flatten import flatten
from qexport.ir.simulate import Simulation, dequantize, fake_quantize_
from qexport.model.decoder import float_block, float_head
from qexport.model.sublayers import modules
from qexport.quantize.pt2e import graphs
from qexport.quantize.pt2e.observers import ClippingObserver, MinMaxObserver
from qexport.quantize.scan import scan
from qexport.quantize.weights.bands import with_bands
from qexport.quantize.weights.outliers import Outliers
from qexport.quantize.weights.rotation import Rotation, rotate
from qexport.quantize.weights.rounding import round_nearest_
from qexport.runtime.context import ForwardContext
from qexport.runtime.inputs import advance, side_inputs
from tests import tiny
from tests.helpers import LINEARS, no_forward_context, open_checkpoint, random_ids, reference_model
from tests.support.quantization import convert_first_layer

CPU = torch.device("cpu")


def rotation_of(source, recipe, found=None):
    return Rotation(source, recipe, with_bands(found or Outliers(), source, recipe))


@pytest.mark.parametrize("size", [1, 7, 96, 576, 1000, 2048])
def test_rotation_is_orthogonal_and_flat_for_any_size(size):
    matrix = rotate(torch.eye(size))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(size), atol=1e-5, rtol=0)
    assert matrix.abs().max() <= 1.001 * (2 / size) ** 0.5


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_rotating_and_balancing_leave_the_logits_alone(checkpoint, family):
    source, ids = open_checkpoint(checkpoint(family)), torch.tensor(random_ids(30))
    spec, recipe = source.spec, Recipe(preset="w4a16")
    rotation = rotation_of(source, recipe, scan(source, recipe, [random_ids(30, 1)])[0])
    hidden, forward_context = (
        rotation.hidden(source.embed(ids)),
        ForwardContext(source, ids.tolist()),
    )
    for layer in range(spec.num_hidden_layers):
        weights = rotation.layer(layer, source.layer(layer))
        hidden, _ = advance(float_block(spec, layer, weights), spec, layer, hidden, forward_context)
    (ours,) = float_head(spec, rotation.head(source.head(slice(None))))(hidden)
    expected = reference_model(checkpoint(family))(ids[None]).logits
    torch.testing.assert_close(ours[0], expected, atol=2e-3, rtol=0)


@pytest.fixture
def uneven_gains(tmp_path):
    """As a trained model's are: alike in all layers, and all but zero for one huge channel."""
    model = tiny.make_model(hidden_size=256)
    gains = torch.logspace(-0.6, 0.3, 256)[torch.randperm(256)]
    gains[77] = 1e-3
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.mul_(gains)
    return open_checkpoint(tiny.save(model, tmp_path))


@pytest.mark.parametrize("form", [Format(4), Format(4, 32)])
def test_bands_round_better_than_one_rotation_of_all_channels(uneven_gains, form):
    """GPTQ's loss goes with the rounding noise times the geometric mean of the inputs' power."""

    def loss(preset):
        weights = rotation_of(uneven_gains, Recipe(preset=preset)).layer(0, uneven_gains.layer(0))
        weight, gain = weights["up_proj.weight"], weights["mlp_norm.weight"]
        rounded = weight.clone()
        round_nearest_(rounded, form)
        noise = (rounded - weight).square().sum() / (weight * gain).square().sum()
        return noise * gain.square().log().mean().exp()

    assert loss("w4a16") < 0.7 * loss("w8a16")


def test_bands_find_faint_directions_that_are_no_channels(tmp_path):
    model = tiny.make_model(hidden_size=128)
    faint = torch.linalg.qr(torch.randn(128, 32)).Q
    for name, parameter in model.model.layers.named_parameters():
        if "norm" in name:
            parameter.fill_(1)
        elif name.split(".")[-2] not in ("o_proj", "down_proj"):
            parameter -= 0.9 * parameter @ faint @ faint.T
    source = open_checkpoint(tiny.save(model, tmp_path))

    def share_in_first_band(preset):
        turned = rotation_of(source, Recipe(preset=preset)).hidden(faint.T)
        return turned[:, :32].square().sum() / 32

    assert share_in_first_band("w4a16-block") > 0.95
    assert share_in_first_band("w8a16") < 0.3


@pytest.mark.parametrize("family", ["phi3", "gemma3"])
def test_an_exported_block_does_not_depend_on_the_example_sizes(checkpoint, family, monkeypatch):
    spec = open_checkpoint(checkpoint(family)).spec

    def code():
        return graphs.export_block(spec, spec.layer_kinds[0], mix_keys=True).code

    before = code()
    monkeypatch.setattr(graphs, "_TOKENS", 7)
    monkeypatch.setattr(graphs, "_PAST", 11)
    assert code() == before


@pytest.mark.parametrize(
    ("family", "form", "kv_bits"),
    [("llama3", Format(8), 8), ("gemma3", Format(4), 16), ("phi3", Format(4, 32), 8)],
)
def test_the_simulation_has_the_bits_of_torchaos_converted_graph(
    checkpoint, tmp_path, family, form, kv_bits
):
    spec, weights, hidden, block, stock = convert_first_layer(checkpoint(family), form, kv_bits)
    block.save(tmp_path)
    block = QuantizedBlock.load(tmp_path)
    for name in LINEARS:  # PT2E gave back the very integers that rounding chose
        stored = block.weights[f"{name}.weight"]
        assert stored.bits == form.bits
        assert torch.equal(dequantize(stored, None, CPU), weights[f"{name}.weight"])

    simulation, past = Simulation(block, CPU), None
    for step in (hidden[:, :, :20], hidden[:, :, 20:21]):
        inputs = (step, *side_inputs(spec, 0, step, past))
        ours = simulation(*inputs)
        assert all(map(torch.equal, ours, stock(*inputs)))
        past = ours[1:]
    for given, returned in zip(("past_key", "past_value"), block.outputs[1:], strict=True):
        encoding = block.encodings[given]
        assert encoding == block.encodings[returned]
        assert (encoding.bits, encoding.zero_point) == (kv_bits, 1 << kv_bits - 1)


@pytest.mark.parametrize(
    ("family", "form"), [("llama3", Format(8)), ("gemma2", Format(4)), ("phi3", Format(4, 32))]
)
def test_integer_linears_and_chunks_change_only_the_rounding(checkpoint, monkeypatch, family, form):
    spec, _, hidden, block, stock = convert_first_layer(checkpoint(family), form, 16)
    monkeypatch.setattr("qexport.kernels.matmul._HAS_VNNI", True)
    monkeypatch.setattr(integer_linear, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(modules, "_CHUNK_SCORES", 0)
    monkeypatch.setattr(modules, "_CHUNK_TOKENS", 5)
    softmaxes = mock.Mock(wraps=modules.masked_softmax)
    monkeypatch.setitem(simulate._FUNCTIONS, "masked_softmax", softmaxes)
    simulation, past = Simulation(block, CPU), None
    with mock.patch.object(torch, "_int_mm", wraps=torch._int_mm) as products:
        for step in (hidden[:, :, :12], hidden[:, :, 12:]):
            inputs = (step, *side_inputs(spec, 0, step, past))
            expected = stock(*inputs)
            products.reset_mock()
            softmaxes.reset_mock()
            for name, ours, theirs in zip(
                block.outputs, simulation(*inputs), expected, strict=True
            ):
                assert (ours - theirs).abs().max() <= 8 * block.encodings[name].scale
            assert products.call_count >= 2 * len(LINEARS)
            assert softmaxes.call_count == 3 * spec.num_key_value_heads
            past = expected[1:]


def test_the_mask_hides_scores_in_the_thousands(checkpoint):
    spec, _, hidden, block, _ = convert_first_layer(checkpoint("qwen2"), Format(8), 16, gain=300)
    softmax = next(op for op in block.ops if op.target == "masked_softmax")
    assert block.encodings[softmax.args[0]].scale * 65535 > 1000
    simulation = Simulation(block, CPU)
    alone, _ = advance(simulation, spec, 0, hidden[:, :, :8], no_forward_context(spec))
    followed, _ = advance(simulation, spec, 0, hidden, no_forward_context(spec))
    torch.testing.assert_close(followed[:, :, :8], alone, atol=0.01, rtol=0)


def test_an_op_with_a_keyword_that_would_be_lost_is_refused():
    def flattened(keywords):
        graph = torch.fx.Graph()
        x = graph.placeholder("x")
        quantize = torch.ops.quantized_decomposed.quantize_per_tensor.default
        total = graph.call_function(torch.ops.aten.add.Tensor, (x, x), keywords)
        graph.output(graph.call_function(quantize, (total, 0.1, 0, 0, 255, torch.uint8)))
        return flatten(torch.fx.GraphModule(torch.nn.Module(), graph), {})

    assert [op.args for op in flattened({}).ops] == [("x", "x")]
    with pytest.raises(ValueError, match=r"add has the keyword arguments \{'alpha': 2\}"):
        flattened({"alpha": 2})


def test_positions_that_calibration_never_saw_are_not_clipped(checkpoint):
    spec, weights, hidden, block, _ = convert_first_layer(checkpoint("llama"), Format(8), 16)
    inputs = (hidden, *side_inputs(spec, 0, hidden, offset=1900))
    _, keys, _ = Simulation(block, CPU)(*inputs)
    torch.testing.assert_close(keys, float_block(spec, 0, weights)(*inputs)[1], atol=5e-3, rtol=0)


def test_the_clipping_observer_finds_the_best_clip():
    values = torch.randn(4000, 64, generator=torch.Generator().manual_seed(0))
    values[0, 0] = 25

    def error(observer):
        return (fake_quantize_(values.clone(), observer.encoding()) - values).square().mean()

    clipping, covering_all = (
        k(torch.uint8, symmetric=True) for k in (ClippingObserver, MinMaxObserver)
    )
    for batch in values.split(500):
        clipping(batch)
        covering_all(batch)
    assert covering_all.bounds() == (values.min().item(), 25)
    by_trial = []
    for high in range(8, 26):
        trial = MinMaxObserver(torch.uint8, symmetric=True)
        trial(torch.tensor([float(high)]))
        by_trial.append(error(trial))
    assert error(clipping) < min(1.02 * min(by_trial), 0.9 * error(covering_all))


def test_a_simulated_step_is_freed_without_the_garbage_collector(checkpoint):
    """A child collects seldom, so a cycle would keep every step's tensors and a layer's weights."""
    spec, _, hidden, block, _ = convert_first_layer(checkpoint(), Format(8))
    gc.disable()
    try:
        output = weakref.ref(Simulation(block, CPU)(hidden, *side_inputs(spec, 0, hidden))[0])
        assert output() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("rounding", ["nearest", "gptq"])
def test_nearest_rounding_to_4_bits_gets_neither_bands_nor_even_neurons(uneven_gains, rounding):
    eight_bit, four_bit = (
        rotation_of(uneven_gains, recipe).layer(0, uneven_gains.layer(0))
        for recipe in (Recipe(preset="w8a16"), Recipe(preset="w4a16", rounding=rounding))
    )
    has_bands = not torch.equal(eight_bit["q_proj.weight"], four_bit["q_proj.weight"])
    assert has_bands == (rounding == "gptq")
    stored = uneven_gains.layer(0)["down_proj.weight"].norm(dim=0)
    for weights, is_evened in ((eight_bit, True), (four_bit, rounding == "gptq")):
        columns = weights["down_proj.weight"].norm(dim=0)
        assert torch.allclose(columns, stored, rtol=1e-3) != is_evened
