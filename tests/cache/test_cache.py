"""What is reused, what is not, and what survives damage and pruning."""

import os
import shutil
import time

import pytest

from qexport import keys
from qexport.cache import digests, upkeep
from qexport.cache.store import Cache
from qexport.plan.planner import make_plan
from qexport.steps.survey import cached_stages
from tests.helpers import recomputed
from tests.tiny_text import corpus_texts

QUANTIZING = {"export", "prepare", "calibrate", "convert"}
AFTERWARDS = {"evaluate", "lower", "compile", "verify"}


def flip_a_byte(file):
    """In place, and with the modification time put back."""
    stat = file.stat()
    with file.open("r+b") as stream:
        stream.seek(-5, os.SEEK_END)
        byte = stream.read(1)[0]
        stream.seek(-5, os.SEEK_END)
        stream.write(bytes([byte ^ 1]))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_each_change_redoes_only_what_depends_on_it(project, checkpoint, monkeypatch):
    def surveyed():
        return set(cached_stages(make_plan(project.config(), 1 << 34), project.cache).values())

    shutil.rmtree(project.cache)
    assert surveyed() == {False}
    assert recomputed(project.run()) == {"load"} | QUANTIZING | AFTERWARDS
    assert surveyed() == {True}
    with monkeypatch.context() as patch:
        patch.setattr(digests, "hash_file", lambda file: pytest.fail(f"reread {file}"))
        assert all(stage.cached for stage in project.run().stages)
    assert recomputed(project.run("evaluation.max_kl=4")) == set()
    assert recomputed(project.run("target.soc=SM8650")) == {"compile", "verify"}
    assert recomputed(project.run("target.context_length=96")) == {"load"} | AFTERWARDS

    moved = shutil.copytree(checkpoint(), project.folder / "moved")
    assert recomputed(project.run(f"model.id={moved}")) == set()
    flip_a_byte(moved / "model.safetensors")
    assert recomputed(project.run(f"model.id={moved}", until="convert")) == QUANTIZING

    text = project.folder / "text.txt"
    for number in (1, 4):
        text.write_text(corpus_texts("calibration")[number])
        report = project.run(f"calibration.data={text}", until="convert")
        assert recomputed(report) == {"load"} | QUANTIZING

    with monkeypatch.context() as patch:
        patch.setattr(keys, "qairt_version", lambda: "9.9")
        assert recomputed(project.run()) == {"compile", "verify"}
    real = keys.package_version
    monkeypatch.setattr(keys, "package_version", lambda n: "9" if n == "torchao" else real(n))
    assert recomputed(project.run(until="convert")) == QUANTIZING


def test_a_damaged_entry_is_noticed_and_rebuilt(project):
    project.run()
    clean = project.binaries()
    for pattern, damage, stages in (
        ("compile-*/result/context.bin", flip_a_byte, {"compile"}),
        ("lower-*/result/weights.data", os.unlink, {"lower"}),
        ("evaluate-*/result/checksums.json", lambda file: file.write_text("[]"), {"evaluate"}),
        ("quantize-*/block-1/weights.safetensors", flip_a_byte, QUANTIZING),
    ):
        damage(next(project.cache.glob(f"entries/{pattern}")))
        shutil.rmtree(project.output)
        assert recomputed(project.run()) == stages
        assert project.binaries() == clean


def test_no_cache_reuses_and_keeps_nothing(project):
    project.run(until="load")
    before = sorted(project.cache.rglob("*.json"))
    assert recomputed(project.run(until="export", use_cache=False)) == {"load", "export"}
    assert sorted(project.cache.rglob("*.json")) == before


def test_pruning_by_age_and_size_spares_what_a_run_uses(tmp_path):
    for days, name in enumerate(["new", "middle", "old", "ancient"]):
        with Cache(tmp_path) as cache:
            cache.entry(name).ensure(lambda folder: (folder / "data").write_bytes(bytes(10_000)))
        os.utime(tmp_path / "entries" / name, (time.time() - days * 86_400,) * 2)

    def pruned(size, age):
        return [group.name for group in upkeep.prune(tmp_path, size, age)]

    assert pruned(None, 2.5 * 86_400) == ["ancient"]
    assert pruned(25_000, None) == ["old"]
    with Cache(tmp_path) as running:
        entry = running.entry("middle")
        assert pruned(0, None) == ["new"]
        assert entry.is_whole()
    assert pruned(0, None) == ["middle"]
    assert upkeep.list_groups(tmp_path) == []
