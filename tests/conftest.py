import copy
import functools
import gc
import json
import os
import shutil

import pytest

# Test processes run side by side, and the tiny models gain nothing from threads.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ.pop("GITHUB_STEP_SUMMARY", None)
# The emulator's threads spin on every core that they may use, so each test process gets its own.
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: workers] or cores)

from qexport.execution import session
from qexport.quantize import layerwise
from qexport.speculate import examples
from qexport.stages import sample
from tests import tiny
from tests.helpers import reference_model, reference_tokenizer
from tests.support.generation import SYSTEM, asked_ids, greedy, last_logits
from tests.support.project import InlinePool, Project
from tests.support.sharing import SharedExports
from tests.support.speculation import save_guessable
from tests.tiny_embedder import save_embedder
from tests.tiny_vision import save_vision_model


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        runs_natively = item.path.parent.name in ("qnn", "lower") or "smollm" in item.path.name
        if runs_natively or "probed_cache" in item.fixturenames:  # every project has probed it
            item.add_marker(pytest.mark.compiler)
    items.sort(key=lambda item: item.path.name != "test_smollm.py")  # the longest starts first


def pytest_sessionfinish():
    gc.unfreeze()  # or triton, which torch imports, reports the frozen objects as leaks


@pytest.fixture(autouse=True)
def _private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("QEXPORT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("QAIHUB_CLIENT_INI", str(tmp_path / "client.ini"))


@pytest.fixture(autouse=True)
def _quick_collections():
    """A run collects garbage after each layer. Spare it the libraries' objects, as a child does."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A family's tiny model on disk. Do not change it: copy it."""

    @functools.cache
    def saved(family="llama", **changes):
        return tiny.save(tiny.make_model(family, **changes), tmp_path_factory.mktemp(family))

    return saved


@pytest.fixture(scope="session")
def guessable(tmp_path_factory):
    """A tiny model for speculative decoding, on disk. Do not change it: copy it."""
    return functools.cache(
        lambda family="llama3": save_guessable(tmp_path_factory.mktemp("guessable"), family)
    )


@pytest.fixture(scope="session")
def probed_cache(tmp_path_factory, checkpoint):
    """A cache that holds the compiler's probe for the default chip, and nothing else."""
    project = Project(tmp_path_factory.mktemp("probed"), checkpoint())
    project.run(until="plan", cache_dir=project.cache)
    return project.cache


@pytest.fixture(scope="session")
def export_once():
    """Tracing is most of a tiny run's time, and many tests trace the same model."""
    real, traced = layerwise.export_blocks, {}

    def export_blocks(spec, recipe):
        key = repr(spec), recipe.rotate, recipe.kv_cache.width
        if key not in traced:
            traced[key] = real(spec, recipe)
        return copy.deepcopy(traced[key])

    export_blocks.real = real
    return export_blocks


@pytest.fixture
def project(tmp_path, checkpoint, probed_cache, export_once, monkeypatch):
    monkeypatch.setattr(session, "LocalPool", InlinePool)
    monkeypatch.setattr(layerwise, "export_blocks", export_once)
    monkeypatch.setattr(sample, "_MOST_TOKENS", 8)  # a random model never stops by itself
    monkeypatch.setattr(examples, "ANSWER_TOKENS", 24)
    shutil.copytree(probed_cache / "entries", tmp_path / "cache" / "entries")
    return Project(tmp_path, checkpoint())


@pytest.fixture(autouse=True)  # so that it sees the patches of the test's other fixtures
def _shared_exports(request, tmp_path_factory, monkeypatch, _private_folders):
    if request.node.get_closest_marker("shares_exports") and "project" in request.fixturenames:
        base = tmp_path_factory.getbasetemp()
        folder = (base.parent if worker else base) / "shared-exports"
        folder.mkdir(exist_ok=True)
        SharedExports(folder, request.getfixturevalue("project").cache).install(monkeypatch)


@pytest.fixture
def task(project, checkpoint):
    """Twelve questions. transformers' own answer is expected of all but the last two."""
    model, tokenizer = reference_model(checkpoint()), reference_tokenizer(checkpoint())
    questions = [f"Where does parcel {n * 37} go{'?' * n}" for n in range(12)]
    replies = [greedy(last_logits(model), asked_ids(tokenizer, q), 4) for q in questions]
    expected = [*tokenizer.batch_decode(replies[:10]), "no", "no"]
    records = [{"prompt": q, "expected": e} for q, e in zip(questions, expected, strict=True)]
    records[3] = {
        "messages": [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": questions[3]},
            {"role": "assistant", "content": expected[3]},
        ]
    }
    (project.folder / "task.jsonl").write_text("\n".join(map(json.dumps, records)))
    settings = [f"evaluation.prompts={project.folder}/task.jsonl", "evaluation.answer_tokens=4"]
    return (
        [*settings, f"chat.system_prompt={SYSTEM}", "target.context_length=96"],
        questions,
        expected,
    )


@pytest.fixture(scope="session")
def vision_checkpoint(tmp_path_factory):
    """A tiny vision-language model on disk. Do not change it: copy it."""
    return functools.cache(
        lambda kind="idefics3": save_vision_model(kind, tmp_path_factory.mktemp(kind))
    )


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """A tiny embedding model on disk. Do not change it: copy it."""
    return functools.cache(lambda kind="bert": save_embedder(kind, tmp_path_factory.mktemp(kind)))
