"""The app's runtime: its version, and the context lengths that it gets."""

import pytest

from qexport.errors import InputError
from qexport.plan.planner import make_plan
from qexport.qnn.backends import local
from tests.support.plans import LLAMA, plan_for


@pytest.mark.parametrize("written", ["2.50", '"2.50"', "2.50.40", "'2.050'", "v2.50.0.260101"])
def test_a_version_is_read_however_it_is_written(project, written):
    project.file.write_text(project.file.read_text().replace("soc:", f"qairt: {written}, soc:"))
    assert project.config().target.qairt == "2.50"


@pytest.mark.parametrize(
    ("installed", "app", "fault"),
    [
        ("2.51.0", "2.50", "pip install onnxruntime-qnn==2.6.0"),
        ("2.50.40", "2.48", "pip install onnxruntime-qnn==2.4.0"),
        ("2.52.0", "2.60", "works with 2.48 to 2.53. Run `pip install onnxruntime-qnn==2.9.0"),
        ("2.53.0", "2.52", "pip install onnxruntime-qnn==2.7.0"),
        ("2.47.0", "null", "pip install onnxruntime-qnn==2.6.0"),
        ("2.50.40", "2.50", ""),
        ("2.49.40", "2.100", ""),
    ],
)
def test_a_compiler_newer_than_the_app_is_refused_with_the_fix(
    project, monkeypatch, installed, app, fault
):
    monkeypatch.setattr(local, "qairt_version", lambda *_: installed)
    faults = make_plan(project.config(*[f"target.qairt={app}"] * (app != "null")), 1 << 34).faults
    assert [fault in message for message in faults] == [True] * bool(fault)


def test_the_compiler_that_breaks_the_delta_rule_is_refused(project, checkpoint, monkeypatch):
    config = project.config(f"model.id={checkpoint('qwen3_5')}")
    for installed, faults in (("2.51.0", []), ("2.53.0", [True])):
        monkeypatch.setattr(local, "qairt_version", lambda *_, version=installed: version)
        assert ["qnn==2.7.0" in fault for fault in make_plan(config, 1 << 34).all_faults] == faults


def test_ai_hub_builds_for_the_apps_version(project):
    assert (
        make_plan(project.config("target.backend=aihub", "target.qairt=2.49"), 1 << 34).qairt
        == "2.49"
    )
    with pytest.raises(InputError, match=r"QAIRT 2\.48 or newer"):
        project.config("target.qairt=2.40")


def test_a_runtime_that_the_chip_lacks_is_refused(project):
    with pytest.raises(InputError, match="neither Genie nor GenieX supports QCS6490"):
        project.run("target.soc=QCS6490", "target.runtime=genie")


@pytest.mark.parametrize(
    ("settings", "lengths"),
    [
        (["context_length=1024"], [1024]),
        (["context_length=2048"], [512, 2048]),
        (["context_length=4096"], [1024, 4096]),
        (["context_length=[4096]"], [4096]),
        (["context_length=2048", "prefill_length=512"], [2048]),
        (
            ["context_length=4096", "weight_sharing=false"],
            [4096],
        ),  # each graph would copy the weights
    ],
)
def test_a_long_context_gets_a_shorter_one(project, settings, lengths):
    plan = plan_for(
        project, LLAMA, (2048, 8192, 16, 32), *(f"target.{setting}" for setting in settings)
    )
    assert plan.context_lengths == lengths


def test_the_shorter_graphs_give_way_to_the_memory_budget(project):
    settings = [
        "target.context_length=4096",
        "target.prefill_length=128",
        "target.embedding=table",
        "quantizer.rounding=nearest",
    ]
    config = plan_for(project, LLAMA, (2048, 8192, 16, 32), *settings).config
    config.target.runtime = None
    roomy, tight = make_plan(config, 4 << 30), make_plan(config, 3 << 30)
    assert (roomy.context_lengths, tight.context_lengths) == ([1024, 4096], [4096])
    assert roomy.faults == tight.faults == []
    assert any("no shorter graphs" in warning for warning in tight.warnings)


def test_several_lengths_with_a_sliding_window_need_the_newest_runtime(project, checkpoint):
    def plan(*settings):
        model = checkpoint("gemma3", max_position_embeddings=4096)
        return make_plan(
            project.config(f"model.id={model}", *(f"target.{s}" for s in settings)), 1 << 34
        )

    assert plan("context_length=2048").context_lengths == [2048]
    assert plan("context_length=2048", "qairt=2.51").context_lengths == [512, 2048]
    both = "context_length=[512, 2048]"
    assert any("need QAIRT 2.51" in fault for fault in plan(both, "qairt=2.50").faults)
    assert any("need QAIRT 2.51" in warning for warning in plan(both).warnings)


@pytest.mark.parametrize(
    ("installed", "app", "fix"),
    [
        ("2.48.40", "2.48", "Upgrade the app's"),
        ("2.49.40", "2.51", "onnxruntime-qnn==2.7.0"),
        ("2.50.40", "2.50", ""),
    ],
)
def test_a_feature_that_an_older_genie_runs_wrongly_names_its_version(
    project, checkpoint, monkeypatch, installed, app, fix
):
    monkeypatch.setattr(local, "qairt_version", lambda *_: installed)
    settings = [
        f"model.id={checkpoint('gemma2')}",
        "target.context_length=128",
        f"target.qairt={app}",
    ]
    faults = make_plan(project.config(*settings), 1 << 34).all_faults
    assert ["needs QAIRT 2.50" in message and fix in message for message in faults] == [
        True
    ] * bool(fix)
