"""Mixtures of experts, from the checkpoint to Genie, against transformers."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from qexport.cli.app import app
from qexport.config.rules import linear_modules
from qexport.errors import InputError, QualityError
from qexport.evaluate import sample
from qexport.lower import split
from qexport.plan.planner import make_plan
from qexport.plan.speed import bytes_per_token
from tests import tiny
from tests.helpers import (
    assert_same_logits,
    cached_model,
    decibels,
    forced_logits,
    random_ids,
    reference_model,
    rename_tensors,
    simulated_logits,
)
from tests.support.lora import save_lora
from tests.support.settings import IS_MENDED, RIGHT_DB, UNSHARED, WRONG_DB

switches = pytest.mark.skipif(IS_MENDED, reason="This compiler does not switch experts.")
WIDE_CACHE = "quantizer.kv_cache.bits=16"


def median_decibels(got, wanted):
    """A token whose experts nearly tie may get others, and so differ widely."""
    return torch.tensor(list(map(decibels, got, wanted))).median()


def genie_decibels(bundle, *references):
    ids, logits = forced_logits(bundle, random_ids(20), random_ids(8, 1))
    return [median_decibels(logits, r(torch.tensor([ids])).logits[0, 19:]) for r in references]


def misrouting(folder):
    model = reference_model(folder)
    for name, weight in model.named_parameters():
        if name.endswith(("gate.weight", "router.weight")):
            weight.copy_(weight.roll(1, 0))
    return model


def with_router(monkeypatch, change):
    """Have lowering alone change the router's weight."""
    real = split.rewrite_sublayer

    def rewrite(sublayer, block, *rest):
        if sublayer.stacked:
            block = block.with_weight("router.weight", change(block.weights["router.weight"]))
        return real(sublayer, block, *rest)

    monkeypatch.setattr(split, "rewrite_sublayer", rewrite)


@pytest.mark.parametrize("family", tiny.MIXTURES)
def test_the_float_model_is_transformers(checkpoint, tmp_path, family):
    assert_same_logits(checkpoint(family), reference_model(checkpoint(family)))
    stacked = tiny.save(tiny.make_model(family), tmp_path / "m", save_original_format=False)
    assert_same_logits(stacked, reference_model(checkpoint(family)))


@pytest.mark.parametrize(
    ("family", "form"),
    [("granitemoeshared", "auto"), ("olmoe", "dense"), ("qwen3_moe", "auto"), ("lfm2_moe", "auto")],
)
def test_genie_gives_transformers_logits(project, checkpoint, family, form):
    folder = checkpoint(family)
    report = project.run(f"model.id={folder}", UNSHARED, WIDE_CACHE, f"target.experts={form}")
    assert report.other_experts < 0.1
    right, wrong = genie_decibels(project.output, reference_model(folder), misrouting(folder))
    assert right > RIGHT_DB > WRONG_DB > wrong


@switches
def test_a_switched_step_reads_less_and_has_each_expert_once(project, checkpoint, capsys):
    folder = checkpoint("granitemoe", num_local_experts=16, intermediate_size=256)
    settings = [f"model.id={folder}", "evaluation.tokens=0", "quantizer.preset=w4a16-block"]
    # In a real model, outliers leave the neurons so few steps that the NPU's rounding down shows.
    settings += ["quantizer.rounding=nearest", "quantizer.activations.headroom=16"]
    report = project.run(*settings)
    assert all(check.passed for check in report.verification)
    prefill, decode = (len(binary) for _, binary in sorted(project.binaries().items()))
    assert decode < 1.2 * prefill

    def profiled(form):
        options = [f"--set={each}" for each in (*settings, form)]
        app(["profile", str(project.file), "--simulate", "--json", *options], standalone_mode=False)
        return json.loads(capsys.readouterr().out)[-1]["ddr_bytes"]

    assert profiled("target.experts=switched") < profiled("target.experts=dense") / 2


@switches
def test_the_plan_counts_what_a_token_reads(project, checkpoint):
    def planned(*settings):
        return make_plan(project.config(f"model.id={checkpoint('olmoe')}", *settings), 1 << 33)

    unchosen = 2 * 3 * (3 * 64 * 96 + 8 * (64 + 64 + 96))  # with 8 bytes for each row's scale
    assert bytes_per_token(planned("target.experts=dense")) - bytes_per_token(planned()) == unchosen
    assert planned("quantizer.preset=w4a16-block").switches_experts
    blocks = "quantizer.rules=[{match: '*expert*', weights: {block_size: 32}}]"
    for setting in (blocks, "target.backend=aihub"):
        assert not planned(setting).switches_experts
        assert any(
            "target.experts" in f for f in planned(setting, "target.experts=switched").faults
        )
    plan = planned("quantizer.rules=[{match: '*', weights: {bits: 4}}]")
    modules = linear_modules(plan.spec, plan.config.quantizer)
    assert modules["model.layers.0.mlp.router"].format.bits == 8
    with pytest.raises(InputError, match="float16"):
        project.run(f"model.id={checkpoint('olmoe')}", "target.soc=SM8635", until="plan")


def test_a_wrong_router_fails_verification(project, checkpoint, monkeypatch):
    with_router(monkeypatch, lambda weight: weight.rows(np.roll(np.arange(6), 1)))
    with pytest.raises(QualityError, match="Verification failed"):
        project.run(f"model.id={checkpoint('granitemoe')}", "evaluation.tokens=0")


def test_a_near_tie_does_not_fail_verification(project, tmp_path, monkeypatch):
    """The experts share their rows of the router in pairs, and lowering breaks each tie."""
    model = tiny.make_model("granitemoe", num_local_experts=4, num_experts_per_tok=1)
    for layer in model.model.layers:
        router = layer.block_sparse_moe.router.weight
        router[1::2] = router[::2]
    settings = [f"model.id={tiny.save(model, tmp_path / 'tied')}", "evaluation.tokens=0"]
    leads = np.float32([[1], [1.01], [1.01], [1]])
    with_router(monkeypatch, lambda weight: replace(weight, scales=weight.scales * leads))
    assert all(check.passed for check in project.run(*settings).verification)
    monkeypatch.setattr(sample, "_NEAR_TIE", 0)
    with pytest.raises(QualityError, match="Verification failed"):
        project.run(*settings, use_cache=False)


def test_gptq_beats_nearest_and_copes_with_an_expert_that_saw_nothing(project, tmp_path):
    model = tiny.make_model("lfm2_moe")
    for layer in model.model.layers[1:]:
        layer.feed_forward.expert_bias[0] = -5
        layer.feed_forward.experts.gate_up_proj[0] *= 4
    settings = [f"model.id={tiny.save(model, tmp_path / 'm')}", "quantizer.preset=w4a16-block"]
    gptq = project.run(*settings, "quantizer.average_bits=4.2", until="evaluate")
    assert all(0 < error < 0.02 for name, error in gptq.modules.items() if "expert" in name)
    block = cached_model(project.cache).block(2)
    gate = next(op.outputs[0] for op in block.ops if op.target == "expert_linear")
    assert block.encodings[gate].range[1] > 12  # the others' values are about unit normal
    nearest = project.run(*settings, "quantizer.rounding=nearest", until="evaluate")
    assert gptq.quality.kl < nearest.quality.kl


def test_a_sinks_neurons_leave_their_expert(project, tmp_path):
    """As in the real Granite: one neuron is thousands of times larger on the template's tokens."""
    model, channel = tiny.make_model("granitemoe"), 11
    table, layer = model.model.embed_tokens.weight, model.model.layers[0]
    table[:, channel], layer.self_attn.o_proj.weight[channel] = -3, 0
    table[:6, channel] = 30
    mixture = layer.block_sparse_moe
    mixture.router.weight[4, channel] = 0.3
    mixture.experts.gate_up_proj[4, [7, 71]] = 0
    mixture.experts.gate_up_proj[4, [7, 71], channel] = torch.tensor([10.0, 30])
    mixture.experts.down_proj[4, :, 7] *= 0.1
    folder, ids = tiny.save(model, tmp_path / "m"), [0, *random_ids(24)]
    project.run(f"model.id={folder}", WIDE_CACHE, "evaluation.tokens=0")
    assert "side_gate.weight" in cached_model(project.cache).block(1).weights
    wanted = reference_model(folder)(torch.tensor([ids])).logits[0]
    found = simulated_logits(project.cache, folder, ids)
    assert decibels(found[:1], wanted[:1]) > 30 and median_decibels(found, wanted) > 30


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_lora_is_merged_into_attention_and_refused_in_the_experts(project, checkpoint):
    folder, adapter = checkpoint("olmoe"), project.folder / "lora"
    merged = save_lora(reference_model(folder), adapter).merge_and_unload()
    assert_same_logits(folder, merged, adapter)
    save_lora(reference_model(folder), adapter, target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(InputError, match="changes a mixture's experts"):
        project.run(f"model.id={folder}", f"model.adapter={adapter}", until="plan")


@pytest.mark.parametrize("missing", ["experts.2.up_proj", "experts.5."])
def test_a_checkpoint_that_lacks_an_expert_is_refused(project, checkpoint, missing):
    folder = shutil.copytree(checkpoint("olmoe"), project.folder / "m")
    rename_tensors(folder / "model.safetensors", lambda name: None if missing in name else name)
    with pytest.raises(InputError, match=r"experts\.gate_up_proj|experts\.0\."):
        project.run(f"model.id={folder}", until="load")
