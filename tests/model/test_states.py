"""Models with states, borrowed caches and per-layer tables, in every part but Genie."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from qexport.errors import InputError
from qexport.evaluate.answers import answer_all
from qexport.evaluate.attribution import attribute
from qexport.model.reading import read_spec
from qexport.quantize.weights.outliers import Outliers
from qexport.quantize.weights.rotation import Rotation
from qexport.runtime.models import FloatModel
from tests.helpers import (
    assert_same_logits,
    cached_model,
    greedy_regret,
    open_checkpoint,
    random_ids,
    reference_model,
)
from tests.support.lora import save_lora

FAMILIES = ("lfm2", "qwen3_5", "gemma4")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_window_runs_in_several_steps_and_chunks(checkpoint, family):
    folder = checkpoint(family)
    assert_same_logits(folder, reference_model(folder), ids=random_ids(600))


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_that_share_a_start_do_not_share_a_state(checkpoint, family):
    folder = checkpoint(family)
    prompts = [random_ids(9) + random_ids(3 + n, seed=n + 1) for n in range(3)]
    answers = answer_all(FloatModel(open_checkpoint(folder)), prompts, 6, [], 1 << 30)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert greedy_regret(reference_model(folder), prompt, answer).max() < 1e-3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_lora_on_every_linear_is_merged(checkpoint, tmp_path, family):
    folder = checkpoint(family)
    tuned = save_lora(reference_model(folder), tmp_path, target_modules="all-linear")
    assert_same_logits(folder, tuned.merge_and_unload(), adapter=tmp_path)


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("lfm2", "{preset: w4a16}"),
        ("qwen3_5", "{preset: w4a16-block, average_bits: 4.5}"),
        ("gemma4", "{preset: w4a16-block, average_bits: 4.5}"),
    ],
)
def test_gptq_and_explain(project, checkpoint, family, recipe):
    settings = [f"model.id={checkpoint(family)}", f"quantizer={recipe}", "calibration.tokens=2048"]
    report = project.run(*settings, until="evaluate")
    source, config = open_checkpoint(checkpoint(family)), project.config(*settings)
    (choices,) = project.cache.glob("entries/quantize-*/*/outliers.safetensors")
    rotation = Rotation(source, config.quantizer, Outliers.load(choices.parent, source.device))
    with torch.no_grad():
        model = cached_model(project.cache)
        tensors = attribute(source, rotation, model, [random_ids(64)], project.folder)
    assert 0.4 < sum(tensor.kl for tensor in tensors) / report.quality.kl < 2.5
    nearest = project.run(*settings, "quantizer.rounding=nearest", until="evaluate")
    assert report.quality.kl < nearest.quality.kl


def test_gemma_4_may_keep_the_keys_of_layers_that_borrow(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("gemma4"), tmp_path / "model")
    file, name = folder / "model.safetensors", "model.layers.{}.self_attn.k_proj.weight"
    tensors = load_file(file)
    save_file(tensors | {name.format(2): tensors[name.format(0)].clone()}, file)
    assert_same_logits(folder, reference_model(checkpoint("gemma4")))


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("lfm2", {"full_attn_idxs": []}, "no layer of attention"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("gemma4", {"enable_moe_block": True}, "mixture of experts"),
        ("gemma4", {"attention_k_eq_v": True}, "attention_k_eq_v"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(checkpoint, family, change, named):
    with pytest.raises(InputError, match=named):
        read_spec(json.loads((checkpoint(family) / "config.json").read_text()) | change)
