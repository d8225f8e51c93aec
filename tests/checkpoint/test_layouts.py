"""Checkpoints as trainers and multimodal models save them, against transformers' logits."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from qexport.errors import InputError
from qexport.model.reading import read_spec
from qexport.model.spec import FAMILIES
from tests.helpers import assert_same_logits, open_checkpoint, reference_model, rename_tensors
from tests.support.multimodal import KINDS, save_multimodal


@pytest.fixture
def copy(checkpoint, tmp_path):
    return lambda family="llama": shutil.copytree(checkpoint(family), tmp_path / "copy")


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("model.embed_tokens", "lm_head"),
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod._fsdp_wrapped_module.{name}",
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module._fsdp_wrapped_module.mlp."),
        lambda name: name.removeprefix("model."),
    ],
)
def test_other_names_for_the_same_tensors(checkpoint, copy, rename):
    folder = copy()
    rename_tensors(folder / "model.safetensors", rename)
    assert_same_logits(folder, reference_model(checkpoint()))


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (lambda name: None if "embed" in name else name, "lacks model.embed_tokens"),
        (lambda name: name.replace("lm_head", "module.model.norm"), "name the same tensor"),
    ],
)
def test_an_untied_model_needs_each_tensor_once(copy, rename, message):
    folder = copy("qwen2")
    rename_tensors(folder / "model.safetensors", rename)
    with pytest.raises(InputError, match=message):
        open_checkpoint(folder)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("old_names", [True, False])
def test_a_multimodal_checkpoints_text_model(tmp_path, kind, old_names):
    model = save_multimodal(kind, tmp_path, old_names)
    assert_same_logits(tmp_path, model)
    if kind == "gemma3":  # the check can fail
        model.model.language_model.norm.weight += 0.1
        with pytest.raises(AssertionError):
            assert_same_logits(tmp_path, model)


def test_only_tensors_that_are_known_to_be_unused_are_left_out(tmp_path):
    model = save_multimodal("llava", tmp_path)
    stored = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    attention = "model.language_model.layers.0.self_attn"

    def add(*names):
        save_file(stored | {name: torch.ones(4) for name in names}, tmp_path / "model.safetensors")

    add("model.audio_tower.conv.weight", "model.image_newline", "mtp.fc.weight")
    assert_same_logits(tmp_path, model)
    add(f"{attention}.k_scale", f"{attention}.q_proj.input_scale")
    assert_same_logits(tmp_path, model)
    for unknown in (
        *("model.language_model.steering", "logit_bias", "model.unembed_tokens.bias"),
        *(f"{attention}.v_head.weight", f"{attention}.output_scale", "model.norm.input_scale"),
    ):
        add(unknown)
        with pytest.raises(InputError, match=f"holds {unknown}, which"):
            open_checkpoint(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_text_config_leaves_out_what_transformers_defaults(family):
    dense = {"num_local_experts": 0, "layer_types": ["attention"] * 32} if "moe" in family else {}
    spec = read_spec({"model_type": "llava", "text_config": {"model_type": family} | dense})
    whole = json.loads(transformers.AutoConfig.for_model(family).to_json_string(use_diff=False))
    assert spec == read_spec({"model_type": "llava", "text_config": whole | dense})


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "granitemoehybrid", "num_local_experts": 0}, "hybrid, with mamba layers"),
        ({"model_type": "mixtral", "num_local_experts": 8}, "mixture of experts"),
        ({"model_type": "paligemma", "text_config": {"model_type": "gemma"}}, "'gemma'"),
    ],
)
def test_a_multimodal_model_is_refused_as_a_plain_one_is(config, named):
    with pytest.raises(InputError, match=named):
        read_spec(config)


@pytest.mark.parametrize(
    ("outer", "inner", "tied"), [(True, False, True), (False, True, True), (False, False, False)]
)
def test_the_head_is_tied_at_either_level(outer, inner, tied):
    text = {"tie_word_embeddings": inner}
    config = {"model_type": "llava", "tie_word_embeddings": outer, "text_config": text}
    assert read_spec(config).tie_word_embeddings == tied
