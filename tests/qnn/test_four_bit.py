"""4-bit weights through the compiler, the emulator and Genie."""

import json

import pytest

from tests.helpers import decibels, forced_logits, genie_tokens, random_ids, simulated_logits

WIDE = {"hidden_size": 256, "intermediate_size": 1024, "tie_word_embeddings": False}
WEIGHTS = 2 * (2 * 256 * 256 + 2 * 128 * 256 + 3 * 256 * 1024)


@pytest.mark.parametrize(
    "overrides",
    [
        ["quantizer.preset=w4a16"],
        ["quantizer.preset=w4a16-block"],
        [
            "quantizer.preset=w4a16-block",
            "quantizer.weights.block_size=16",
            "quantizer.head.bits=4",
        ],
        ["quantizer.weights={bits: 4, block_size: 128}", "quantizer.rounding=nearest"],
    ],
)
def test_the_binary_is_4_bit_and_computes_what_was_evaluated(project, checkpoint, overrides):
    folder = checkpoint(**WIDE)
    common = [f"model.id={folder}", "target.weight_sharing=false", "quantizer.embedding.bits=8"]
    report = project.run(*common, *overrides, "quantizer.kv_cache.bits=16")
    # Rounding to 4 bits is a noise of about 20 dB, so any second rounding would show here.
    assert min(check.sqnr_db for check in report.verification) > 45

    tables = 2 * 512 * 256
    size = (project.output / "token_ar1_cl64_1_of_1.bin").stat().st_size - tables
    assert 0.45 * WEIGHTS < size < 0.75 * WEIGHTS

    ids, logits = forced_logits(project.output, random_ids(21), random_ids(12, seed=1))
    assert decibels(logits, simulated_logits(project.cache, folder, ids)[20:]) > 40


@pytest.mark.parametrize(
    ("hidden", "inner", "block_size"),
    [(192, 384, 48), (576, 1536, 192), (80, 240, 16), (80, 240, "null")],
)
def test_sizes_that_the_compiler_gets_wrong_unaided(project, checkpoint, hidden, inner, block_size):
    folder = checkpoint(hidden_size=hidden, intermediate_size=inner, num_hidden_layers=1)
    report = project.run(
        f"model.id={folder}",
        f"quantizer.weights={{bits: 4, block_size: {block_size}}}",
        "quantizer.rounding=nearest",
        "quantizer.kv_cache.bits=16",
        "target.weight_sharing=false",
    )
    assert min(check.sqnr_db for check in report.verification) > 45
    assert len(genie_tokens(project.output, random_ids(21), 4)) == 4


@pytest.mark.parametrize("weights", ["{bits: 8}", "{bits: 4}", "{bits: 4, block_size: 16}"])
def test_no_stray_memory_reaches_a_binary(project, checkpoint, monkeypatch, weights):
    folder = checkpoint(hidden_size=80, intermediate_size=240, num_hidden_layers=1)
    settings = [f"model.id={folder}", f"quantizer.weights={weights}", "quantizer.rounding=nearest"]

    def compiled_on(junk):
        monkeypatch.setenv("MALLOC_PERTURB_", junk)  # glibc fills new allocations with it
        project.run(*settings, "evaluation.tokens=0", "target.verify=false", use_cache=False)
        return {name: hash(data) for name, data in project.binaries().items()}

    assert compiled_on("85") == compiled_on("170") != {}


def test_mixed_precision_reaches_its_average_and_is_recorded(project):
    plain = project.run("quantizer.preset=w4a16", until="evaluate")
    mixed = project.run("quantizer.preset=w4a16", "quantizer.average_bits=5.5")
    assert mixed.quality.kl < 0.8 * plain.quality.kl
    manifest = json.loads((project.output / "manifest.json").read_text())
    rules = manifest["chosen_rules"]
    assert rules == manifest["config"]["quantizer"]["rules"]
    sizes = {"q": 96, "k": 48, "v": 48, "o": 96, "gate": 160, "up": 160, "down": 160}
    widened = sum(sizes[rule["match"].split(".")[-1].removesuffix("_proj")] for rule in rules)
    assert 5.2 < 4 + 4 * widened / (2 * sum(sizes.values())) <= 5.5

    chosen = project.binaries()
    project.run("quantizer.preset=w4a16", f"quantizer.rules={json.dumps(rules)}")
    assert project.binaries() == chosen
