"""The check of our float model against transformers', which every run makes."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from qexport.checkpoint.reader import Checkpoint
from qexport.checkpoint.source import ModelFiles
from qexport.errors import InputError, QualityError
from qexport.evaluate.float_check import reference_errors
from qexport.model import families
from qexport.quantize import device
from tests import tiny
from tests.helpers import assert_same_logits, open_checkpoint, random_ids, reference_model


def edited(folder, place, **changes):
    shutil.copytree(folder, place)
    config = json.loads((place / "config.json").read_text()) | changes
    config = {key: value for key, value in config.items() if value != "unset"}
    (place / "config.json").write_text(json.dumps(config))
    return place


@torch.no_grad()
def errors(folder, checkpoint=None):
    config = json.loads((folder / "config.json").read_text())
    return reference_errors(checkpoint or open_checkpoint(folder), config, random_ids(16), 128)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    "strays",
    [
        {"sliding_window": 8},
        {"sliding_window": 8, "use_sliding_window": False, "sliding_window_pattern": 3},
        {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1},
    ],
)
def test_windows_are_read_as_transformers_reads_them(checkpoint, tmp_path, family, strays):
    listed = {} if family in ("granite4", "qwen3_5", "gemma4") else {"layer_types": "unset"}
    folder = edited(checkpoint(family), tmp_path / "model", **strays, **listed)
    assert_same_logits(folder, reference_model(folder))
    assert max(errors(folder).values()) < 1e-7


@pytest.mark.parametrize(
    ("misread", "part"),
    [
        ({"sliding_windows": (None, 4096)}, "model.layers.1"),
        ({"embedding_multiplier": 1.1}, "model.embed_tokens"),
        ({"residual_multiplier": 0.9}, "model.layers.0"),
        ({"rms_norm_eps": 0.01}, "model.layers.0"),
        ({"logits_scaling": 1.1}, "lm_head"),
        ("rope", "model.layers.0"),
    ],
)
def test_a_misreading_is_found_where_it_is(checkpoint, misread, part):
    folder = checkpoint("llama3")
    spec = open_checkpoint(folder).spec
    if misread == "rope":  # without its scaling
        misread = {"ropes": (replace(spec.ropes[0], divisors=(1.0,) * (spec.head_dim // 2)),)}
    wrong = Checkpoint(replace(spec, **misread), [folder / "model.safetensors"])
    found = errors(folder, wrong)
    assert next(name for name in found if found[name] > 1e-4 and name != "sliding_window") == part


def test_a_run_stops_at_a_misreading(project, checkpoint, monkeypatch):
    model = f"model.id={edited(checkpoint(), project.folder / 'model', sliding_window=8)}"
    assert project.run(model, until="convert").float_check.sqnr_db > 70
    misreading = replace(families.FAMILIES["llama"], windows=families.SlidingLayers.ALL)
    monkeypatch.setitem(families.FAMILIES, "llama", misreading)
    with pytest.raises(QualityError, match=r"differs from transformers' in model\.layers\.0"):
        project.run(model, "evaluation.tokens=0")
    assert not project.output.exists()


def test_a_gpu_is_used_only_if_it_computes_what_the_cpu_does(checkpoint, monkeypatch):
    folder, warnings = checkpoint(), []
    right = open_checkpoint(folder)
    wrong = Checkpoint(
        replace(right.spec, residual_multiplier=1.01), [folder / "model.safetensors"]
    )
    assert device.disagreement(right, open_checkpoint(folder)) is None
    assert "another first layer" in device.disagreement(right, wrong)
    if torch.cuda.is_available():
        return
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # one that then fails
    files = ModelFiles(folder, (folder / "model.safetensors",), None)
    assert device.open_on_device(files, right.spec, "auto", warnings.append).device.type == "cpu"
    assert "so the CPU does the work" in warnings[0]
    with pytest.raises(InputError, match="fails on the first layer"):
        device.open_on_device(files, right.spec, "cuda", warnings.append)
