"""The estimate of tokens/s, and the cycle simulator's step times."""

import json

import pytest

from qexport.plan.needs import speed
from qexport.plan.planner import make_plan

# Qualcomm's published decode speeds at w4a16 and context 4096 (ai-hub-models 0.47), in tokens/s.
PUBLISHED = [
    ((2048, 8192, 16, 32), {"SM8750": 64.1, "SM8850": 74.4}),
    ((3072, 8192, 28, 24), {"SM8750": 28.0, "SM8850": 32.7}),
    ((4096, 14336, 32, 32), {"SM8750": 14.1, "SM8850": 16.2}),
]


@pytest.mark.parametrize(("shape", "rates"), PUBLISHED)
def test_the_estimate_is_near_the_published_speeds(project, shape, rates):
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8}
    config |= dict(zip(keys, shape, strict=True)) | {"max_position_embeddings": 8192}
    (project.folder / "config.json").write_text(json.dumps(config))
    settings = [
        f"model.id={project.folder}",
        "quantizer.preset=w4a16",
        "target.context_length=4096",
    ]
    plan = make_plan(project.config(*settings, "target.soc=[SM8750, SM8850, SM8650]"), 1 << 36)
    *known, unknown = (speed(plan, target) for target in plan.targets)
    assert unknown is None
    for found in known:
        assert found.decode_tokens_per_s == pytest.approx(rates[found.soc], rel=0.15)
        assert found.low_tokens_per_s < rates[found.soc] < found.high_tokens_per_s


def test_profile_simulates_each_split_and_names_the_stand_in(project):
    settings = ["target.splits=2", "target.soc=[SM8750, QCS9075]"]
    project.run(*settings, until="lower")
    command = ["profile", project.file, "--simulate", *(f"--set={s}" for s in settings)]
    rows = json.loads(project.cli(*command, "--json").stdout)
    assert [(row["simulated_soc"], row["phase"]) for row in rows] == [
        (soc, phase) for soc in ("SA8775P", "QCS9075") for phase in ("prefill", "decode")
    ]
    for row in rows:
        assert row["step_ms"] == pytest.approx(sum(split["step_ms"] for split in row["splits"]))
        assert row["ddr_bytes"] > 2 * 96 * (3 * 160 + 3 * 96) + 96 * 512  # the weights
    assert rows[0]["first_token_full_context_ms"] == pytest.approx(4 * rows[0]["step_ms"])
    shown = project.cli(*command).stdout
    assert (shown.count("SA8775P stood in"), shown.count("Time to first token")) == (1, 2)
