"""The reported figures against transformers and a plain computation of them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from qexport.checkpoint import reader as checkpoint_module
from qexport.errors import InputError, QualityError
from qexport.quantize.weights import channels
from qexport.runtime.models import SimulatedModel
from tests import tiny
from tests.helpers import (
    cached_model,
    open_checkpoint,
    recomputed,
    reference_model,
    reference_tokenizer,
    streamed_logits,
)
from tests.tiny_text import corpus_texts

pytestmark = pytest.mark.shares_exports

FOUR_BIT = "quantizer.preset=w4a16"


def test_quality_is_what_its_definition_says(project, checkpoint, monkeypatch):
    monkeypatch.setattr(checkpoint_module, "_SLICE_WEIGHTS", 96 * 100)  # six uneven slices
    text = project.folder / "held out.txt"
    text.write_text(corpus_texts("evaluation")[1])
    report = project.run(
        FOUR_BIT, f"evaluation.data={text}", "target.context_length=600", until="evaluate"
    )

    ids = reference_tokenizer(checkpoint()).encode(text.read_text(), add_special_tokens=False)
    windows = [[0, *ids[start : start + 63]] for start in range(0, 4 * 63, 63)]
    simulated = SimulatedModel(cached_model(project.cache), open_checkpoint(checkpoint()))
    model = reference_model(checkpoint())
    full = [0, *ids[:599]]

    def both(window):
        return torch.stack(
            [model(torch.tensor([window])).logits[0], streamed_logits(simulated, [window])]
        )

    # The first half of the windows are scored as part of the full-context one.
    in_full = both(full)
    scored = [in_full[:, :64], in_full[:, 63:127], *map(both, windows[2:])]
    for quality, batch, logits in (
        (report.quality, windows, torch.stack(scored, 1)),
        (report.full_context, [full], in_full[:, None]),
    ):
        tokens, (p, q) = torch.tensor(batch), logits.log_softmax(-1)
        exact = torch.nn.functional.nll_loss(p[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        loss = torch.nn.functional.nll_loss(q[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        assert quality.tokens == tokens.numel()
        assert quality.float_ppl == pytest.approx(exact.exp().item(), rel=1e-4)
        assert quality.quantized_ppl == pytest.approx(loss.exp().item(), rel=1e-3)
        assert quality.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-3)
        same = (p.argmax(-1) == q.argmax(-1)).float().mean().item()
        assert quality.top1 == pytest.approx(same, abs=0.005)


@pytest.mark.parametrize("tokens", [64, 256])  # one window, and enough to go side by side
def test_each_layers_error_is_the_same_on_two_threads(project, tokens):
    def errors(threads):
        torch.set_num_threads(threads)
        for entry in project.cache.glob("entries/evaluate-*"):
            shutil.rmtree(entry)
        report = project.run(f"evaluation.tokens={tokens}", until="evaluate")
        assert "evaluate" in recomputed(report)
        return [layer[name] for layer in report.layers for name in ("error", "running_error")]

    try:
        assert errors(1) == pytest.approx(errors(2), rel=0.02)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("family", ["llama3", "gemma3"])
def test_gptq_beats_nearest_rounding_on_held_out_text(project, checkpoint, family):
    settings = [f"model.id={checkpoint(family)}", FOUR_BIT, "calibration.tokens=4096"]
    gptq = project.run(*settings, until="evaluate")
    nearest = project.run(*settings, "quantizer.rounding=nearest", until="evaluate")
    assert gptq.quality.kl < 0.8 * nearest.quality.kl


def test_dead_channels_and_a_few_tokens_do_not_fail_a_run(project, checkpoint):
    folder = shutil.copytree(checkpoint(), project.folder / "dead")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"][:40] = 0
    tensors["model.layers.0.input_layernorm.weight"][:9] = 0
    tensors["model.layers.1.self_attn.v_proj.weight"][:] = 0
    tensors["model.layers.1.self_attn.k_proj.weight"][:24] = 0
    save_file(tensors, folder / "model.safetensors")
    report = project.run(
        f"model.id={folder}", "quantizer.preset=w4a16-block", "calibration.tokens=128"
    )
    assert report.quality.kl < 1
    assert any("too few for GPTQ" in warning for warning in report.warnings)


def test_rules_decide_each_modules_format(project):
    rules = [
        {"match": "*.mlp.*", "weights": {"bits": 4, "block_size": 16}},
        {"match": "model.layers.1.mlp.down_proj", "weights": {"bits": 8}},
    ]
    project.run(f"quantizer.rules={json.dumps(rules)}", until="convert")
    model = cached_model(project.cache)

    def form(layer, name):
        weight = model.block(layer + 1).weights[f"{name}.weight"]
        return weight.bits, weight.scales.shape[1]

    assert [form(0, "q_proj"), form(0, "down_proj")] == [(8, 1), (4, 10)]
    assert [form(1, "up_proj"), form(1, "down_proj")] == [(4, 6), (8, 1)]


def test_a_failed_gate_names_the_worst_tensor_and_a_fix_and_keeps_the_bundle(project):
    project.run("target.verify=false")
    before = {file: file.read_bytes() for file in project.output.rglob("*.*")}
    rule = 'quantizer.rules=[{match: "model.layers.1.*", weights: {bits: 4}}]'
    with pytest.raises(QualityError) as failure:
        project.run(rule, "quantizer.rounding=nearest", "evaluation.max_kl=0.01")
    assert "Worst tensor: model.layers.1." in str(failure.value)
    assert "quantizer.rounding: gptq" in str(failure.value)
    assert {file: file.read_bytes() for file in project.output.rglob("*.*")} == before
    written = json.loads((project.output.with_name("tiny.failed") / "report.json").read_text())
    assert written["quality"]["kl"] > 0.01
    assert (written["exit_code"], written["stages"][-1]["name"]) == (3, "evaluate")
    project.run("target.verify=false", until="evaluate")
    assert not project.output.with_name("tiny.failed").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_missing_gpu(project):
    with pytest.raises(InputError, match="--device cpu"):
        project.run(device="cuda")


def test_gemmas_outlier_channels_cost_little(project, monkeypatch):
    def kl(folder):
        return project.run(f"model.id={folder}", use_cache=False, until="evaluate").quality.kl

    folder = tiny.save(tiny.with_outliers(tiny.make_model("gemma3"), 300), project.folder / "big")
    shrunk = kl(folder)
    monkeypatch.setattr(channels, "_MOST", 1)
    assert shrunk < min(0.02, kl(folder) / 5)
