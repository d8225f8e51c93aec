"""No command replaces another config's bundle, or a file that it did not write."""

from pathlib import Path

import pytest

from qexport import load_config
from qexport.bundle.reports import FAILED, PRIVATE, remove_beside, write_beside
from qexport.cli.destinations import refuse_shared_output, unclaimed_output
from qexport.cli.init import init
from qexport.errors import InputError
from qexport.report.results import Report
from tests.support.project import CONFIG


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, text=""):
    (file := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def test_two_configs_for_one_model_get_a_folder_each(checkpoint):
    def output_of(name):
        init(str(checkpoint()), None, ["SM8750"], None, Path(name), force=True)
        return load_config(name).output

    first, second = output_of("a.yaml"), output_of("b.yaml")
    assert (first.name, second.name) == (checkpoint().name, f"{checkpoint().name}-2")
    save(first / "manifest.json")
    assert output_of("a.yaml") == first


def test_a_new_config_avoids_bundles_and_baselines():
    save("out/x/manifest.json")
    save("nightly.yml", CONFIG.replace("max_kl: 5", "baseline: out/x-2/SM8750"))
    save("workflow.yaml", "on: push")
    Path("out/x-4").mkdir()
    assert unclaimed_output(Path("out/x"), Path("new.yaml"), "out/x-3") == Path("out/x-4")


def test_the_configs_of_one_run_may_not_share_or_nest_their_outputs():
    file = save("a.yaml", CONFIG)
    Path("link").symlink_to("out")
    earlier = {file: load_config(file)}
    for output in ("out/a", "link/a", "out/a/SM8750", "out"):
        with pytest.raises(InputError, match="a folder of its own"):
            refuse_shared_output(load_config(file, [f"output={output}"]), earlier)
    refuse_shared_output(load_config(file, ["output=out/ab"]), earlier)


def test_the_users_files_beside_the_output_are_kept(tmp_path):
    output, report = tmp_path / "x", Report("model", "w8a16", log=str(tmp_path / "run.log"))
    report.memory = [(1.0, 1.0)]
    mine = save("x.report/report.json", '{"notes": "mine"}')
    assert write_beside(output, PRIVATE, report).parent.name == "run.report"
    assert mine.read_text() == '{"notes": "mine"}'

    page = write_beside(output, FAILED, report)
    notes = save("x.failed/.notes")
    remove_beside(output, FAILED)
    assert (page.exists(), notes.exists()) == (False, True)
