"""Configs as people save them, and what a wrong one is told."""

import random
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from qexport import load_config
from qexport.config.editor import json_schema
from qexport.config.loader import sections
from qexport.config.schema import Sampler
from qexport.errors import InputError

ROOT = Path(__file__).parents[2]
CLEAN = """\
model:
  id: org/model
quantizer:
  preset: w4a16-block
  rotate: false
  kv_cache: {bits: 16}
target:
  soc: SM8750
  context_length: 2048
"""
LEAVES = [
    ".".join((*path, name))
    for path, section in sections().items()
    for name in section.model_fields
    if (*path, name) not in sections()
]


@pytest.fixture
def load(tmp_path):
    def load(text=CLEAN, *overrides, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "c.yaml", overrides)

    return load


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings(load, encoding):
    assert load(CLEAN.replace("\n", "\r\n\r\n"), encoding=encoding) == load()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("2048", '"2048"'),
        ("16}", "'16'}"),
        ("false", "No"),
        ("w4a16-block", "W4A16-Block"),
        ("target:", "Target:"),
        ("context_length", "Context-Length"),
        ("SM8750", "sm8750"),
        ("SM8750", "Snapdragon 8 Elite"),
        ("SM8750", "8 elite"),
        ("target:", "calibration:\nevaluation: {}\ntarget:"),
        ("  soc: SM8750", "  <<: {soc: SM8750, context_length: 1}"),
    ],
)
def test_spellings(load, old, new):
    assert load(CLEAN.replace(old, new)).model_dump() == load().model_dump()


def test_the_preset_decides_what_is_left_out(load):
    def decided(*overrides):
        config = load(CLEAN, *overrides)
        weights, recipe = config.quantizer.weights, config.quantizer
        return weights.bits, weights.block_size, recipe.rounding, config.evaluation.max_kl

    assert decided() == (4, 32, "gptq", 0.2)
    assert decided("quantizer.preset=w8a16") == (8, None, "nearest", 0.05)
    assert decided("quantizer.weights.bits=8") == (8, None, "nearest", 0.05)
    assert decided("quantizer.weights.block_size=null") == (4, None, "gptq", 0.3)


def test_where_paths_start(load, tmp_path, monkeypatch):
    (tmp_path / "org" / "model").mkdir(parents=True)
    (elsewhere := tmp_path / "else where").mkdir()
    monkeypatch.chdir(elsewhere)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    text = CLEAN + "calibration: {data: my text.txt}\noutput: bundle\n"
    config = load(text, "evaluation.data=b #1.txt", "model.adapter=~/lora", "model.revision=012e45")
    assert config.model.id == str(tmp_path / "org" / "model")
    assert config.calibration.data == str(tmp_path / "my text.txt")
    assert config.evaluation.data == str(elsewhere / "b #1.txt")
    assert config.model.adapter == str(tmp_path / "home" / "lora")
    assert (config.output, config.model.revision) == (elsewhere / "bundle", "012e45")


def test_every_fault_at_once_with_its_line_and_the_nearest_legal_value(load):
    text = """\
model: {id: org/model}
quantizer:
  preset: w4a16block
  weights: {bits: 5, block_size: 30}
  rotat: true
target:
  soc: SM8751
  context_length: 9999999
  splits: 2
  splits: 3
  max_kl: 1
"""
    with pytest.raises(InputError) as failure:
        load(text, "calibration.tokens=many")
    for expected in (
        r"c.yaml:3: quantizer.preset: .* did you mean w4a16-block\?",
        r"c.yaml:4: quantizer.weights.bits: .* did you mean 4\?",
        r"c.yaml:4: quantizer.weights.block_size: .* did you mean 32\?",
        r"c.yaml:5: quantizer.rotat: unknown key; did you mean rotate\?",
        r"c.yaml:7: target.soc: 'SM8751' is not a known chip. `qexport socs` .* soc_model",
        r"c.yaml:8: target.context_length: .* at most 131072",
        r"c.yaml:10: target.splits: duplicate of .*c.yaml:9",
        r"c.yaml:11: target.max_kl: unknown key; did you mean evaluation.max_kl\?",
        r"--set: calibration.tokens: 'many' .* integer",
    ):
        assert re.search(expected, str(failure.value)), expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "model.id: this key is required"),
        ("- a\n", "expected sections"),
        ("model:\n\tid: x\n", "c.yaml:2: not valid YAML"),
        ("#" * 300_000, "256 KiB"),
        ("a: " + "[" * 5000, "nested deeper"),
        ("a: &a [*a]\n", "nested deeper"),
        (
            "k0: &k0 [x]\n"
            + "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 9}]\n" for n in range(10)),
            "50,000 values",
        ),
    ],
    ids=range(7),
)
def test_files_that_are_no_config(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


JUNK = ["", "0", "-1", "4", "16", "32", "1e9", "4.5", "nan", "true", "null", "auto", "[]", "[1, 1]"]
JUNK += [
    "[[2]]",
    "{}",
    "{a: b}",
    "[{match: x}]",
    "'",
    "é\x1b",
    "*",
    "~nobody/x",
    "9" * 5000,
    "gptq",
]


def test_any_overrides_give_a_config_that_survives_a_round_trip_or_a_clear_error(load):
    generator, accepted = random.Random(0), 0
    keys = [*LEAVES, *(".".join(path) for path in sections()), "x.y", "quantizer.rules.0", "a..b"]
    for _ in range(600):
        count = generator.randint(1, 2)
        overrides = [f"{generator.choice(keys)}={generator.choice(JUNK)}" for _ in range(count)]
        try:
            dumped = load(CLEAN, *overrides).model_dump(mode="json")
        except InputError as error:
            assert re.search(r"--set|c\.yaml", str(error)), overrides
            continue
        accepted += 1
        assert load(yaml.safe_dump(dumped)).model_dump(mode="json") == dumped, overrides
        jsonschema.validate(dumped, json_schema()) if accepted < 15 else None
    assert accepted > 50


def test_an_override_equals_the_same_value_in_the_file(load):
    generator = random.Random(1)
    legal = {
        "quantizer.preset": ["w8a16", "w4a16"],
        "quantizer.head.bits": [4, 8],
        "quantizer.rotate": [True, False],
        "quantizer.rules": [[{"match": "*", "weights": {"bits": 8}}]],
        "evaluation.max_kl": [0.5, 2],
        "target.context_length": [256, [256, 512]],
        "target.soc": [
            "SM8650",
            ["SM8550", "X Elite"],
            {"id": "X", "soc_model": 9, "htp_arch": "v75"},
        ],
        "target.splits": ["auto", 3],
    }
    for _ in range(40):
        values, overrides = yaml.safe_load(CLEAN), []
        for key in generator.sample(sorted(legal), 3):
            value, (*parents, leaf), holder = generator.choice(legal[key]), key.split("."), values
            for parent in parents:
                holder = holder.setdefault(parent, {})
            holder[leaf] = value
            overrides.append(f"{key}={value}")
        assert load(CLEAN, *overrides).model_dump() == load(yaml.safe_dump(values)).model_dump()


@pytest.mark.parametrize("file", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda f: f.name)
def test_shipped_configs_are_valid_and_follow_their_preset(file):
    jsonschema.validate(yaml.safe_load(file.read_text()), json_schema())
    switched = load_config(file, ["quantizer.preset=w4a16"]).quantizer
    assert (switched.weights.bits, switched.weights.block_size, switched.rounding) == (
        4,
        None,
        "gptq",
    )


def test_the_reference_lists_every_key_with_its_default(load):
    page = (ROOT / "docs" / "config.md").read_text().partition("## Presets")[0]
    rows = dict(re.findall(r"^\| `([a-z_.\[\]]+)` \| (.*?) \|", page, re.MULTILINE))
    rows = {key.replace("[]", ""): default for key, default in rows.items()}
    assert set(rows) - {"chat.sampler", "quantizer.rules", "target.soc"} == set(LEAVES)
    defaults = load("model: {id: a/b}\ntarget: {soc: SM8750}").model_dump(mode="json")
    assert rows.pop("chat.sampler") == f"`{defaults['chat']['sampler']}`"
    defaults["chat"]["sampler"] = Sampler().model_dump()
    for key, default in rows.items():
        if literal := re.match("`(.*?)`", default):
            value = defaults
            for part in key.split("."):
                value = value[part]
            assert value == yaml.safe_load(literal[1]), key


@pytest.mark.parametrize(
    ("override", "listed"),
    [
        ("target.max_seq_len=512", "soc, context_length, prefill_length, splits"),
        ("calibration.samples=8", "data, column, subset, split, sequence_length, tokens"),
        ("device=cpu", "model, chat, quantizer, calibration, evaluation, target, output"),
        ("quantizer.rounding=awq", "nearest, gptq"),
        ("quantizer.weights.bits=6", "4, 8"),
        ("quantizer.rotate=maybe", "true, false"),
    ],
)
def test_without_a_near_match_the_choices_are_listed_and_none_is_guessed(load, override, listed):
    with pytest.raises(InputError, match=listed) as failure:
        load(CLEAN, override)
    assert "did you mean" not in str(failure.value)
