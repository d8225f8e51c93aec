"""qexport tune, on a tiny model."""

import contextlib
import json
from dataclasses import replace

import pytest

import qexport
from qexport.cli.tune import tune
from qexport.commands.tune import search
from qexport.errors import InputError, QualityError
from qexport.execution.session import Options
from tests.helpers import recomputed
from tests.support.compressed import SCHEMES, save_compressed


@pytest.fixture
def tuned(project, capsys):
    def run(*overrides, file=None):
        capsys.readouterr()
        tune(
            project.file,
            [f"output={project.output}", *overrides],
            Options(until="evaluate"),
            file,
            True,
        )
        return json.loads(capsys.readouterr().out)

    return run


def test_the_winner_is_smaller_and_passes_afresh(project, tuned):
    coarse = project.run("quantizer.preset=w4a16", until="evaluate", use_cache=False)
    limit = round(coarse.quality.kl / 3, 3)
    found = tuned(f"evaluation.max_kl={limit}")
    first, chosen = found["candidates"][0], found["chosen"]
    assert 4 < chosen["average_bits"] < first["average_bits"] == 8
    assert limit / 2 < chosen["kl"] <= limit
    assert chosen["bytes_per_token"] < 0.9 * first["bytes_per_token"]
    assert "<circle" in (project.folder / "out" / "tiny.tune" / "report.html").read_text()
    entries = {
        kind: len(list(project.cache.glob(f"entries/{kind}-*")))
        for kind in ("float", "sensitivity", "lower")
    }
    assert entries == {"float": 1, "sensitivity": 1, "lower": 0}
    assert len(list(project.cache.glob("entries/scan-*"))) <= 3

    config = qexport.load_config(project.folder / "tiny-tuned.yaml")
    assert config.output == project.output.with_name("tiny-tuned")
    assert not recomputed(qexport.run(config, until="evaluate"))
    afresh = qexport.run(config, use_cache=False)
    assert (afresh.quality.kl, afresh.max_kl) == (chosen["kl"], limit)
    assert afresh.speed[0].bytes_per_token == chosen["bytes_per_token"]

    before = set(project.cache.glob("entries/*"))
    assert tuned(f"evaluation.max_kl={limit}") == found  # it resumes
    assert set(project.cache.glob("entries/*")) == before
    result = project.folder / "tiny-tuned.yaml"
    assert qexport.load_config(result).output == config.output and not project.output.exists()

    result.write_text(edited := result.read_text() + "chat: {system_prompt: Be brief.}\n")
    with pytest.raises(InputError, match="would be lost"):
        tuned(f"evaluation.max_kl={limit}")
    assert result.read_text() == edited


def test_a_recipe_that_fails_on_the_unseen_half_is_not_chosen(project, monkeypatch):
    real = search.run_trial

    def harder(config, options):
        trial = real(config, options)
        seen, unseen = trial.report.quality.halves
        trial.report.quality = replace(trial.report.quality, halves=(seen, 3 * unseen))
        return trial

    monkeypatch.setattr(search, "run_trial", harder)
    config = project.config("evaluation.max_kl=0.3")
    found = search.Search(config, Options(until="evaluate"), lambda: contextlib.nullcontext(print))
    tried = list(found.run())
    assert any(trial.passes_on(0) and not trial.passes_on(1) for trial in tried)
    assert found.chosen.report.quality.halves[1] <= 0.3


def test_the_default_gate_does_not_loosen_with_the_recipe(project, tuned):
    project.file.write_text(project.file.read_text().replace(", max_kl: 5", ""))
    assert (
        tuned("target.soc=SA8295P")["chosen"]["kl"] <= 0.05
    )  # a chip with no blocks or wide cache
    assert "max_kl: 0.05" in (project.folder / "tiny-tuned.yaml").read_text()


def test_a_file_that_is_saved_during_the_search_is_kept(project, tuned, monkeypatch):
    real, result = search.run_trial, project.folder / "tiny-tuned.yaml"

    def while_editing(config, options):
        result.write_text("mine")
        return real(config, options)

    monkeypatch.setattr(search, "run_trial", while_editing)
    monkeypatch.setattr(search, "_MOST_TRIALS", 1)
    with pytest.raises(InputError, match="would be lost"):
        tuned()
    assert result.read_text() == "mine"


def test_the_nearest_miss_is_named_and_nothing_is_overwritten(project, tuned):
    with pytest.raises(QualityError, match="nearest miss is candidate 2"):
        tuned("evaluation.max_kl=1e-9")
    assert not (project.folder / "tiny-tuned.yaml").exists()
    with pytest.raises(InputError, match="would be lost"):
        tuned(file=project.file)
    with pytest.raises(InputError, match="needs a gate"):
        tuned("evaluation.tokens=0")


def test_a_four_bit_checkpoint_is_not_rounded_twice_nor_made_larger(project, tuned):
    save_compressed(folder := project.folder / "model", SCHEMES["int4 group"])
    untuned = project.run(f"model.id={folder}", until="evaluate")
    chosen = tuned(f"model.id={folder}", f"evaluation.baseline={project.output}")["chosen"]
    assert chosen["bytes_per_token"] <= untuned.speed[0].bytes_per_token
    assert chosen["kl"] <= 1.1 * untuned.quality.kl
