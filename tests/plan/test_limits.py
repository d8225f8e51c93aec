"""The shortcuts that keep a large plan quick give the answers of the plain, slow way."""

import fnmatch
import random

import pytest

from qexport.config.rules import linear_modules, unmatched_rules
from qexport.config.schema import Config
from qexport.genie.interface import graph_variants
from qexport.model.reading import read_spec
from qexport.plan import checks, estimates, splits
from tests.support.plans import GIB, LLAMA_8B


def config_with(globs):
    rules = [{"match": glob, "weights": {"bits": 4}} for glob in globs]
    return Config(model={"id": "a/b"}, target={"soc": "SM8750"}, quantizer={"rules": rules})


def spec_with(layers, **changes):
    return read_spec(LLAMA_8B | {"num_hidden_layers": layers} | changes)


def splitter(spec, globs, memory):
    blocks = estimates.block_sizes(spec, config_with(globs))
    return splits.Splitter(spec, blocks, graph_variants(spec, 128, [1024]), memory)


@pytest.mark.parametrize("model_type", ["llama", "phi3"])
def test_rules_match_as_fnmatch_does(model_type):
    spec, generator = spec_with(12, model_type=model_type), random.Random(0)
    starts = ["*", "*.1.", "model.layers.1?.", "*.[!0-5].", "MODEL.layers.[12].", "[", "*[]3]."]
    ends = ["", "*", "*proj", "mlp.*", "*.qkv_proj", "mlp.up_proj", "head", "*[qk]_pro?", "]"]
    for _ in range(60):
        globs = [generator.choice(starts) + generator.choice(ends) for _ in range(5)]
        recipe, used = config_with(globs).quantizer, set()
        for name, module in linear_modules(spec, recipe).items():
            names, (parent, _, leaf) = [name], name.rpartition(".")
            if model_type == "phi3" and leaf in ("q_proj", "k_proj", "v_proj"):
                names.append(f"{parent}.qkv_proj")
            elif model_type == "phi3" and leaf in ("gate_proj", "up_proj"):
                names.append(f"{parent}.gate_up_proj")
            matching = [
                position
                for position, glob in enumerate(globs)
                if fnmatch.filter(names, glob.lower()) and (name != "lm_head" or "head" in glob)
            ]
            assert list(module.rules) == matching[-1:], (globs, name)
            used.update(matching)
        assert unmatched_rules(spec, recipe) == sorted(set(range(5)) - used)


def test_a_rule_is_tried_only_on_names_that_may_match(monkeypatch):
    tried, real = [], fnmatch.filter
    monkeypatch.setattr(
        fnmatch, "filter", lambda names, glob: tried.extend(names) or real(names, glob)
    )
    config = config_with([f"*.{layer}.*.down_proj" for layer in range(128)])
    faults = list(checks.recipe_faults(config, spec_with(64)))
    assert (len(faults), len(tried)) == (64, 64)


@pytest.mark.parametrize("memory", [10 * GIB, 13 * GIB, 512 * GIB])
def test_the_fewest_splits_are_found_without_trying_every_count(memory, monkeypatch):
    search = splitter(spec_with(60), ["*.?.mlp.*", "*.3?.*"], memory)
    expected = next(cut for count in range(1, 63) if search.fits(cut := search.cut(count)))
    counts, real = [], search.cut
    monkeypatch.setattr(search, "cut", lambda count: counts.append(count) or real(count))
    assert search.fewest() == expected
    assert len(counts) <= 4 < len(expected)


def test_a_rule_that_matches_nothing_gets_a_near_name_or_them_all():
    near, far = checks.recipe_faults(config_with(["*.dwon_proj", "*.fc1"]), spec_with(2))
    assert "like model.layers.0.mlp.down_proj" in near and "gate_proj" not in near
    assert all(name in far for name in ("q_proj", "gate_proj", "lm_head", "0 to 1"))
