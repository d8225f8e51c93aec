"""What keeps 8 bits close to float: the compander, the rounding of weights, and the KV cache."""

import json

import pytest
import torch

from qexport.config.recipe import Recipe
from qexport.config.rules import Format
from qexport.data.prepared import Texts
from qexport.model.decoder import float_block, with_weights
from qexport.model.sublayers import modules
from qexport.quantize import scan as scanning
from qexport.quantize.pt2e.observers import CacheObserver
from qexport.quantize.weights.compander import CompanderSpan, LayerOutput, choose_compander
from qexport.quantize.weights.rotation import Rotation
from qexport.quantize.weights.rounding import round_nearest_
from qexport.quantize.weights.unbiased import constant_inputs, round_unbiased_
from qexport.runtime.inputs import side_inputs
from tests import tiny
from tests.helpers import decibels, forced_logits, open_checkpoint, random_ids
from tests.support.settings import RIGHT_DB, UNSHARED


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def stream(sink_sizes):
    """One layer's output for each size, whose first token is a sink of that size."""
    hidden = [normal(50, 64, seed=layer) for layer in range(len(sink_sizes))]
    for window, size in zip(hidden, sink_sizes, strict=True):
        window[0] += size
    return [LayerOutput.of(window) for window in hidden]


def test_the_compander_spans_the_layers_in_which_a_sink_stands_still():
    found = choose_compander(stream([0, 1500, *[2000] * 12, 700, 0]))
    assert (found.compressed_after, found.expanded_after) == (2, 13)
    assert found.gain > 2
    assert choose_compander(stream([0, *[100] * 14, 0])) is None  # too small to matter
    assert choose_compander(stream([2000 * 1.1**layer for layer in range(16)])) is None


def test_the_compander_scales_a_sink_and_leaves_other_tokens_alone():
    compander, x = CompanderSpan(0, 1, gain=4, knee=20), normal(9, 64)
    x[0] += 2000

    def applied(layer, x):
        weights = compander.weights(layer, x[0])
        by_short_name = {name.partition(".")[2]: tensor for name, tensor in weights.items()}
        return with_weights(modules.Compander(64), by_short_name)(x)

    compressed = applied(0, x)
    torch.testing.assert_close(compressed, compander.entering(1, x))
    torch.testing.assert_close(compressed[0], x[0] / 4, rtol=0.04, atol=0)
    torch.testing.assert_close(compressed[1:], x[1:], rtol=0.002, atol=0)
    torch.testing.assert_close(applied(1, compressed), x, rtol=0.01, atol=0)


def test_a_deep_model_with_a_sink_gains_from_it_and_is_right_in_genie(project):
    model = tiny.with_sink(tiny.make_model(tie_word_embeddings=False, num_hidden_layers=8), 6000)
    settings = [f"model.id={tiny.save(model, project.folder / 'model')}"]
    settings += ["quantizer={weights: {bits: 16}, kv_cache: {bits: 16}, head: {bits: 16}}"]
    plain = project.run(*settings, "quantizer.activations.shrink_sink=false", until="evaluate")
    report = project.run(*settings, UNSHARED, "target.splits=2")
    assert report.quality.kl < 0.7 * plain.quality.kl
    assert max(layer["error"] for layer in report.layers) < 0.01
    ids, logits = forced_logits(project.output, [2, *random_ids(19)], [30, 3, 31])
    assert decibels(logits, model(torch.tensor([ids])).logits[0, 19:]) > RIGHT_DB


def test_rounding_errors_cancel_on_the_mean_input_and_on_the_first_token():
    weight, inputs = normal(256, 512), normal(200, 512, seed=1) + normal(512, seed=2)
    inputs[0] = 1
    nearest, unbiased = weight.clone(), weight.clone()
    round_nearest_(nearest, Format(8))
    grid = round_unbiased_(unbiased, Format(8), constant_inputs(inputs))
    integers = unbiased / grid.scales
    torch.testing.assert_close(integers, integers.round().clamp(-128, 127))

    def ratio(x):
        ours, plain = (((rounded - weight) @ x.T).square().sum() for rounded in (unbiased, nearest))
        return ours / plain

    assert ratio(inputs[:1]) < 0.05
    assert ratio(normal(200, 512, seed=3) + normal(512, seed=2)) < 0.6  # other tokens, same mean
    assert ratio(normal(200, 512, seed=4)) < 1.1


def cache_limit(x):
    observer = CacheObserver(torch.uint8, token_axis=0)
    for window in x.split(512):
        observer(window)
    return observer.encoding().scale * 127


def test_the_caches_range_has_the_least_error_and_covers_the_first_token():
    x = normal(4096, 64) * (1 + normal(4096, 1, seed=1).abs())
    x[::512], x[1::512] = 0, 0

    def error(limit):
        return ((x / limit * 127).round().clamp(-128, 127) * limit / 127 - x).square().mean()

    limit, peak = cache_limit(x), float(x.abs().max())
    assert error(limit) < 1.02 * min(error(peak * share) for share in torch.linspace(0.3, 1, 50))
    assert error(limit) < 0.9 * error(peak)
    x[512, 0] = 0.99 * peak
    assert cache_limit(x) > 0.98 * peak


@pytest.mark.parametrize(("family", "is_centred"), [("qwen2", True), ("gemma2", False)])
def test_keys_lose_their_mean_unless_the_scores_are_capped(tmp_path, family, is_centred):
    model = tiny.make_model(family, rope_parameters={"rope_type": "default", "rope_theta": 1e8})
    model = tiny.with_key_bias(model, 20) if is_centred else model
    source, recipe = open_checkpoint(tiny.save(model, tmp_path)), Recipe(kv_cache={"bits": 8})
    found, _ = scanning.scan(source, recipe, [random_ids(64, n) for n in range(4)])
    rotation = Rotation(source, recipe, found)
    weights, hidden = rotation.layer(0, source.layer(0)), source.embed(torch.tensor(random_ids(64)))
    assert ("key_offset.bias" in weights) == is_centred
    if is_centred:
        inputs = (hidden := rotation.hidden(hidden), *side_inputs(source.spec, 0, hidden))
        output, keys, _ = float_block(source.spec, 0, weights)(*inputs)
        weights["key_offset.bias"] = torch.zeros_like(weights["key_offset.bias"])
        plain_output, plain_keys, _ = float_block(source.spec, 0, weights)(*inputs)
        torch.testing.assert_close(output, plain_output, atol=1e-4, rtol=1e-4)
        assert keys.square().mean() < 0.5 * plain_keys.square().mean()


def test_the_caches_cost_is_measured_on_a_long_window(checkpoint):
    """Only its tokens past the 64th differ between the two samples."""
    source, windows = open_checkpoint(checkpoint()), [random_ids(512, n) for n in range(8)]
    other = [window[:64] + random_ids(448, 99) for window in windows]
    first, second = (scanning.scan(source, Recipe(), batch) for batch in (windows, other))
    torch.testing.assert_close(first[0].key_gains, second[0].key_gains)
    assert first[1] != second[1]


def test_the_built_in_texts_open_with_passages_that_are_copied_from_far_back(project):
    settings = ["calibration.sequence_length=1024", "target.context_length=2048"]
    project.run(*settings, until="load")
    (folder,) = (file.parent for file in project.cache.glob("entries/load-*/*/texts.json"))
    calibration = json.loads((folder / "calibration.json").read_text())
    for ids in (calibration[0], Texts.load(folder).full_context):
        runs = [tuple(ids[at : at + 16]) for at in range(len(ids) - 16)]
        assert sum(at - runs.index(run) > 200 for at, run in enumerate(runs)) > 100
