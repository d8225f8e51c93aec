"""The static decoder against transformers' logits."""

import json

import pytest
import torch

from qexport.errors import InputError
from qexport.model.reading import read_spec
from qexport.model.sublayers import modules
from tests import tiny
from tests.helpers import assert_same_logits, random_ids, reference_model


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_prefill_and_cached_decode(checkpoint, family):
    assert_same_logits(checkpoint(family), reference_model(checkpoint(family)))


@pytest.mark.parametrize("family", ["llama", "gemma2", "mistral"])
def test_attention_in_bands(checkpoint, monkeypatch, family):
    monkeypatch.setattr(modules, "_CHUNK_SCORES", 0)
    monkeypatch.setattr(modules, "_CHUNK_TOKENS", 7)
    assert_same_logits(checkpoint(family), reference_model(checkpoint(family)))


@pytest.mark.parametrize("family", ["mistral", "gemma3"])
def test_calibration_windows_may_be_longer_than_a_sliding_window(checkpoint, family):
    folder = checkpoint(family)
    assert_same_logits(folder, reference_model(folder), ids=random_ids(600))


def test_ministral_is_right_up_to_the_context_limit_and_no_further(checkpoint):
    folder = checkpoint("ministral3")
    limit = min(read_spec(json.loads((folder / "config.json").read_text())).context_limits.values())
    assert_same_logits(folder, reference_model(folder), ids=random_ids(limit))
    with pytest.raises(AssertionError):
        assert_same_logits(folder, reference_model(folder), ids=random_ids(limit + 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_half_precision(tmp_path, dtype):
    tiny.save(tiny.make_model("phi3").to(dtype), tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_logits(tmp_path, reference_model(tmp_path))


@pytest.mark.parametrize(
    "family", ["llama", "llama3", "qwen3", "phi3", "gemma3", "mistral", "olmo3"]
)
def test_config_as_transformers_4_and_5_write_it(checkpoint, tmp_path, family):
    model = tiny.make_model(family)
    model.save_pretrained(tmp_path)
    for folder, key in ((tmp_path, "rope_parameters"), (checkpoint(family), "rope_theta")):
        assert key in json.loads((folder / "config.json").read_text())
        assert_same_logits(folder, model)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "'gpt2'"),
        ({"model_type": "mixtral", "num_local_experts": 8}, "mixture of experts"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"hidden_act": "relu"}, "'relu'"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(checkpoint, change, named):
    config = json.loads((checkpoint() / "config.json").read_text())
    with pytest.raises(InputError, match=named):
        read_spec(config | change)
