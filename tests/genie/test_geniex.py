"""Each kind of GenieX bundle, through our reading of its drivers, against transformers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from qexport.commands.model_source import ModelSource
from qexport.commands.runtimes import open_runtime
from qexport.errors import InputError
from qexport.execution.session import Options
from qexport.genie import qwen_drivers
from qexport.plan.planner import make_plan
from tests.helpers import (
    decibels,
    in_genie,
    random_ids,
    reference_model,
    reference_tokenizer,
    worst_turn,
)
from tests.support.settings import RIGHT_DB, UNSHARED, WRONG_DB
from tests.tiny_vision import reference, save_picture

pytestmark = pytest.mark.shares_exports

GENIEX = ["target.runtime=geniex", UNSHARED, "evaluation.tokens=0"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def in_geniex(bundle, turns):
    """The logits after each turn's prompt and after each of its forced tokens."""
    file, root = bundle.parent / "logits.npy", Path(__file__).parents[2]
    command = [sys.executable, Path(__file__).with_name("in_geniex.py"), json.dumps(turns), file]
    paths = os.pathsep.join([str(root), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = os.environ | {"PYTHONPATH": paths}
    done = subprocess.run(command, cwd=bundle, env=env, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
    return torch.from_numpy(np.load(file)).float()


def two_turns(first, second):
    return [
        {"prompt": random_ids(length, length), "force": random_ids(3, 1000 + length)}
        for length in (first, second)
    ]


def worst_of(turns, found, logits_of):
    """In dB. `logits_of` gives the reference's logits for all the conversation's ids."""
    ids, rows = [], []
    for turn in turns:
        ids += turn["prompt"] + turn["force"]
        rows += range(len(ids) - len(turn["force"]) - 1, len(ids))
    return min(map(decibels, found.chunk(len(turns)), logits_of(ids)[rows].chunk(len(turns))))


def text_logits(folder):
    return lambda ids: reference_model(folder)(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize(
    ("family", "window", "settings", "turns", "short_caches"),
    [
        ("llama3", None, ["context_length=[32, 64]", "embedding=table"], (11, 19), []),
        ("olmo3", 64, [], (21, 9), []),  # two RoPE tables
        ("gemma3", 512, ["context_length=768", "prefill_length=128"], (500, 90), [0]),
        ("mistral", 24, ["context_length=[32, 96]"], (11, 50), [1]),  # every layer slides
        ("gemma4", 24, ["context_length=96", "splits=3"], (37, 21), [0]),
    ],
)
def test_two_turns_follow_the_float_model(
    project, checkpoint, family, window, settings, turns, short_caches
):
    folder = checkpoint(family, sliding_window=window) if window else checkpoint(family)
    project.run(f"model.id={folder}", *GENIEX, *(f"target.{each}" for each in settings))
    graphs = json.loads((project.output / "manifest.json").read_text())["graphs"].values()
    names = {name for graph in graphs for name in graph["outputs"] if "swa_key" in name}
    assert names == {f"swa_key_{layer}_out" for layer in short_caches}
    found = in_geniex(project.output, turns := two_turns(*turns))
    assert worst_of(turns, found, text_logits(folder)) > RIGHT_DB - 2
    if short_caches:
        other = checkpoint(family, sliding_window=window // 2)
        assert worst_of(turns, found, text_logits(other)) < WRONG_DB
        with pytest.raises(AssertionError, match="Genie refuses"):
            in_genie(project.output, turns=[])


def test_one_bundle_with_full_length_caches_serves_both_runtimes(project, checkpoint):
    folder = checkpoint("gemma3", sliding_window=24)
    both = "target.runtime=[genie, geniex]"
    report = project.run(f"model.id={folder}", *GENIEX, both, "target.context_length=96")
    assert ["full-length KV caches" in warning for warning in report.warnings] == [True]
    found = in_geniex(project.output, turns := two_turns(37, 21))
    assert worst_of(turns, found, text_logits(folder)) > RIGHT_DB - 2
    assert worst_turn(project.output, reference_model(folder), [(37, 3), (21, 3)]) > RIGHT_DB - 2


@pytest.mark.parametrize(("kind", "side"), [("qwen2_5_vl", 128), ("qwen3_vl", 40)])
def test_two_turns_about_a_picture_follow_the_float_model(
    project, vision_checkpoint, monkeypatch, kind, side
):
    """At 128 pixels, the features span several of the windows by which GenieX reorders them."""
    folder = shutil.copytree(vision_checkpoint(kind), project.folder / "model")
    tokenizer, tokens = reference_tokenizer(folder), (side // 8) ** 2
    settings = [
        f"model.id={folder}",
        f"model.image_size={side}",
        *GENIEX,
        "calibration.tokens=2048",
    ]
    settings += [f"target.context_length={tokens + 112}", f"target.prefill_length={side // 2}"]
    ids = {text: tokenizer.convert_tokens_to_ids(text) for text in qwen_drivers.PICTURE_TOKENS}
    for obstacle in ("has Qwen's ids", "writes plain ChatML") * (side < 128):
        with pytest.raises(InputError, match=obstacle):
            project.run(*settings, use_cache=False)
        monkeypatch.setattr(qwen_drivers, "PICTURE_TOKENS", ids)
    monkeypatch.setattr(qwen_drivers, "PICTURE_TOKENS", ids)
    (folder / "chat_template.jinja").write_text(CHATML)
    project.run(*settings)

    picture = Image.open(save_picture(project.folder / "a.png", side, side))
    np.asarray(picture).tofile(raw := project.folder / "a.raw")
    turns = two_turns(7, 9)
    turns[0]["prompt"][3:3] = [ids["<|vision_start|>"], *[-1] * tokens, ids["<|vision_end|>"]]
    found = in_geniex(project.output, [turns[0] | {"pixels": str(raw)}, turns[1]])

    settings = json.loads((folder / "preprocessor_config.json").read_text())
    cutter = transformers.Qwen2VLImageProcessorPil(**settings)
    inputs = cutter([picture], do_resize=False, return_tensors="pt")

    def logits(sequence):
        is_picture = (sequence := torch.tensor([sequence])) < 0
        sequence[is_picture] = ids["<|image_pad|>"]
        return reference(folder)(sequence, mm_token_type_ids=is_picture.int(), **inputs).logits[0]

    assert worst_of(turns, found, logits) > RIGHT_DB - 2
    inputs["pixel_values"] = -inputs["pixel_values"]
    assert worst_of(turns, found, logits) < WRONG_DB


@pytest.mark.parametrize(
    ("family", "settings", "fault"),
    [
        ("gemma4", ["runtime=[genie, geniex]"], "two head sizes, Genie and GenieX need different"),
        ("gemma3", ["runtime=geniex", "verify_in_genie=true"], "Genie cannot run graphs"),
        ("gemma3", ["runtime=geniex", "prefill_length=80"], "within the sliding window of 64"),
    ],
)
def test_what_needs_two_forms_is_refused_by_name(project, checkpoint, family, settings, fault):
    target = [f"target.{each}" for each in ("context_length=160", *settings)]
    plan = make_plan(project.config(f"model.id={checkpoint(family)}", *target), 1 << 34)
    assert [fault in message for message in plan.faults] == [True]


def test_genie_is_not_given_the_graphs_of_geniex(project, checkpoint):
    config = project.config(f"model.id={checkpoint('olmo3')}", *GENIEX)
    with (
        pytest.raises(InputError, match="for GenieX alone"),
        open_runtime(ModelSource(config), Options(), "compiled"),
    ):
        pass
