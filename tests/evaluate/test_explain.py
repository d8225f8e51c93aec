"""Which tensor loses most, against rounding each one alone; and where two answers part."""

import json
import re
from dataclasses import replace

import pytest
import torch

from qexport.config.recipe import Recipe
from qexport.errors import InputError, QualityError
from qexport.evaluate.advice import advise, kind_of
from qexport.evaluate.attribution import attribute
from qexport.ir import simulate
from qexport.quantize.weights.outliers import Outliers
from qexport.quantize.weights.rotation import Rotation
from qexport.report.results import TensorError
from qexport.runtime.models import SimulatedModel
from tests import tiny
from tests.helpers import (
    cached_model,
    open_checkpoint,
    random_ids,
    reference_model,
    reference_tokenizer,
    streamed_logits,
)
from tests.support.generation import greedy, last_logits
from tests.support.quantization import saved, without_outlier_handling
from tests.support.settings import EIGHT_BITS

COARSE = ["quantizer.preset=w4a16", "quantizer.rounding=nearest"]


def mean_kl(wanted, got):
    p, q = wanted.log_softmax(-1), got.log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1).mean().item()


def test_the_estimates_match_rounding_each_tensor_alone_in_transformers(project, checkpoint):
    """Without rotation, a tensor of ours is the same tensor in transformers."""
    rule = "quantizer.rules=[{match: '*.1.mlp.up_proj', weights: {bits: 4}}]"
    plain = ["quantizer.rotate=false", "quantizer.rounding=nearest", EIGHT_BITS]
    project.run(rule, *plain, until="convert")
    ours, stored = open_checkpoint(checkpoint()), cached_model(project.cache)
    windows = [random_ids(64, seed) for seed in range(16)]
    rotation = Rotation(ours, Recipe(rotate=False), Outliers())
    with torch.no_grad():
        ranked = attribute(ours, rotation, stored, windows, project.folder)
    found = {error.name: error for error in ranked}
    assert len(found) == len(ranked)
    assert (ranked[0].name, ranked[0].layer) == ("model.layers.1.mlp.up_proj.weight", 1)

    ids = torch.tensor(windows)
    wanted = reference_model(checkpoint())(ids).logits
    for layer, module in ((1, "mlp.up_proj"), (0, "mlp.down_proj"), (0, "self_attn.k_proj")):
        model, name = reference_model(checkpoint()), f"model.layers.{layer}.{module}.weight"
        weight = stored.block(layer + 1).weights[f"{module.partition('.')[2]}.weight"]
        model.get_parameter(name).copy_(simulate.dequantize(weight, None, ours.device))
        assert found[name].kl == pytest.approx(mean_kl(wanted, model(ids).logits), rel=0.3)

    model, block = reference_model(checkpoint()), stored.block(1)
    encoding = block.encodings[block.outputs[2]]
    model.model.layers[0].self_attn.v_proj.register_forward_hook(
        lambda _, __, values: simulate.fake_quantize_(values, encoding)
    )
    cache = found["model.layers.0.self_attn.value_cache"]
    assert (cache.kind, cache.bits) == ("cache", 8)
    assert cache.kl == pytest.approx(mean_kl(wanted, model(ids).logits), rel=0.3)


def test_a_gate_that_a_sink_fails_names_it_and_not_the_cache(project, monkeypatch):
    model = saved(project, tiny.with_sink(tiny.make_model(tie_word_embeddings=False), 20_000))
    without_outlier_handling(monkeypatch)
    with pytest.raises(QualityError) as failure:
        project.run(model, EIGHT_BITS, "evaluation.max_kl=0.05")
    worst = failure.value.report.tensors[0]
    assert worst.kind == "activation"
    assert f"Worst tensor: {worst.name}" in str(failure.value)
    assert worst.name.endswith(("residual", "down_proj.input", "down_proj.output"))
    assert "kv_cache" not in str(failure.value)
    assert worst.name in (project.folder / "out/tiny.failed/report.html").read_text()


WEIGHT = TensorError("model.layers.1.mlp.up_proj.weight", 1, 1.0, "weight", 4)


@pytest.mark.parametrize(
    ("settings", "tensor", "wanted"),
    [
        (COARSE, WEIGHT, "rounding: gptq"),
        ([*COARSE[:1], "calibration.tokens=16384"], WEIGHT, '"model.layers.*.mlp.up_proj"'),
        (
            ["quantizer.head.bits=4"],
            replace(WEIGHT, name="lm_head.weight", layer=None),
            "head.bits",
        ),
        (COARSE, replace(WEIGHT, name="model.embed_tokens.weight", bits=8), "embedding.bits: 16"),
        (COARSE, replace(WEIGHT, kind="cache", bits=8), "kv_cache.bits: 16"),
        ([], replace(WEIGHT, bits=8), "rounding: gptq"),
        (["quantizer.rounding=gptq"], replace(WEIGHT, bits=8), "weights: {bits: 16}"),
        (COARSE, replace(WEIGHT, kind="activation", bits=16), "headroom: 1.05"),
        ([], replace(WEIGHT, kind="activation", bits=16, clipped=True), "calibration.tokens"),
    ],
)
def test_the_advice_reaches_the_worst_tensor(project, settings, tensor, wanted):
    *_, advice = advise(project.config(*settings), [tensor], has_wide_matmul=True)
    assert wanted in advice


def test_no_rule_is_advised_for_a_patch_embedding(project):
    names = ("embeddings.patch_embedding", "encoder.layers.3.mlp.fc1")
    tensors = [
        TensorError(f"model.vision_model.{name}.weight", None, kl, "weight", 8)
        for name, kl in zip(names, (2.0, 1.0), strict=True)
    ]
    *_, advice = advise(project.config(), tensors, has_wide_matmul=True)
    assert '"model.vision_model.encoder.layers.*.mlp.fc1"' in advice


def test_the_advice_is_for_the_largest_kind_and_not_the_worst_tensor(project):
    keys = [
        TensorError(f"model.layers.{n}.self_attn.key_cache", n, 0.5, "cache", 8) for n in range(6)
    ]
    sums, worst, advice = advise(project.config(), [WEIGHT, *keys], has_wide_matmul=True)
    assert "key cache 3 (75%), up_proj weights 1 (25%)" in sums
    assert WEIGHT.name in worst
    assert advice.endswith("key cache: quantizer.kv_cache.bits: 16")
    *_, limit, advice = advise(project.config(), [WEIGHT, *keys], has_wide_matmul=False)
    assert "no finer format for the key cache" in limit and "up_proj weights" in advice


def test_the_advised_settings_lower_the_loss_of_every_kind(project):
    """The last advice for each kind is followed at once, and each kind is then measured again."""

    def explained(*settings):
        with pytest.raises(QualityError) as failure:
            project.run("evaluation.max_kl=1e-9", *settings, until="evaluate")
        return failure.value.report.kinds

    start = ["quantizer.rounding=gptq", "quantizer.embedding.bits=8", EIGHT_BITS]
    before, config = explained(*start), project.config(*start)
    (file,) = project.cache.glob("entries/*/*/tensors.json")
    tensors = [TensorError(**fields) for fields in json.loads(file.read_text())]
    settings, rules = {}, []
    for kind in before:
        of_kind = [replace(t, clipped=False) for t in tensors if kind_of(t) == kind.name]
        if found := re.search(r": (quantizer\S+): (.*)", [*advise(config, of_kind, True)][-1]):
            settings[found[1]] = found[2]
            rules += [found[2][1:-1]] * (found[1] == "quantizer.rules")
        else:
            assert (kind.name, kind.bits) == ("16-bit weights, norms and biases", 16)
    settings["quantizer.rules"] = f"[{', '.join(rules)}]"
    after = explained(*start, *(f"{key}={value}" for key, value in settings.items()))
    left = {kind.name: kind.kl for kind in after}
    assert len(before) > 10
    for kind in (row for row in before if row.bits == 8):
        assert left.get(kind.name, 0) < kind.kl / 10, kind
    assert sum(row.kl for row in after) < sum(row.kl for row in before) / 10


def test_a_rule_takes_a_name_from_explain_or_says_which_key_does(project):
    def rule(name):
        return f"quantizer.rules=[{{match: {name}, weights: {{bits: 16}}}}]"

    project.run(rule(WEIGHT.name), until="convert")
    assert cached_model(project.cache).block(2).weights["up_proj.weight"].bits == 16
    with pytest.raises(InputError, match=r"set quantizer\.kv_cache\.bits"):
        project.run(rule("model.layers.1.self_attn.key_cache"))
    with pytest.raises(InputError, match="16-bit weights need HTP v73"):
        project.run(rule(WEIGHT.name), "target.soc=SM8450")


def test_the_command_shows_where_the_answers_part(project, checkpoint):
    question, flags = "Where is [bold]the[/bold] ferry?", [f"--set={setting}" for setting in COARSE]
    done = project.cli("explain", project.file, question, "--max-tokens=12", "--json", *flags)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    kls = [tensor["kl"] for tensor in found["tensors"]]
    assert kls == sorted(kls, reverse=True)
    assert {tensor["layer"] for tensor in found["tensors"]} == {None, 0, 1}
    assert {tensor["kind"] for tensor in found["tensors"]} == {"weight", "activation", "cache"}

    tokenizer, model = reference_tokenizer(checkpoint()), reference_model(checkpoint())
    chat = [{"role": "user", "content": question}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    simulated = SimulatedModel(cached_model(project.cache), open_checkpoint(checkpoint()))
    theirs = greedy(last_logits(model), ids, 12)
    ours = greedy(lambda ids: streamed_logits(simulated, [ids])[-1], ids, 12)
    at = next(n for n, (a, b) in enumerate(zip(theirs, ours, strict=True)) if a != b)
    parting, logits = found["prompt"]["parting"], last_logits(model)(ids + theirs[:at])
    assert parting["position"] == at
    assert [parting["choices"][side][0]["id"] for side in ("float", "quantized")] == [
        theirs[at],
        ours[at],
    ]
    assert parting["margin"] == pytest.approx(
        float(logits[theirs[at]] - logits[ours[at]]), abs=1e-3
    )

    shown = project.cli("explain", project.file, question, "--max-tokens=12", *flags).stdout
    assert found["tensors"][0]["name"] in shown
    assert f"margin of {parting['margin']:.2f}" in shown
