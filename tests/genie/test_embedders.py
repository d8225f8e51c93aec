"""Embedding models through every command, against sentence-transformers."""

import json
import shutil
import subprocess

import openai
import pytest
import torch
import yaml

from qexport.cli.app import app
from qexport.errors import InputError, QualityError
from qexport.evaluate.retrieval import score
from qexport.lower import embedder as lowering
from qexport.qairt import library_path
from tests.helpers import recomputed
from tests.support.server import serving
from tests.tiny_embedder import LENGTH, TEXTS, reference_vectors, worst_error

CLOSE = 0.05  # a cosine of 0.999


@pytest.fixture
def cli(project, embedder, capsys):
    config = {
        "model": {"id": str(embedder())},
        "calibration": {"tokens": 1024},
        "evaluation": {"tokens": 2048, "min_top_ten": 0.85},
        "target": {"soc": "SM8750", "platform": "linux"},
        "output": str(project.output),
    }
    project.file.write_text(yaml.safe_dump(config))

    def call(*arguments):
        capsys.readouterr()
        assert not app([*map(str, arguments), "--json"], standalone_mode=False), capsys.readouterr()
        printed = capsys.readouterr()
        call.stderr = printed.err
        return json.loads(printed.out)

    return call


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "qwen3"])
def test_each_form_gives_the_librarys_vectors(project, embedder, cli, kind):
    report = project.run(f"model.id={embedder(kind)}", "target.verify_in_genie=true")
    assert report.verification[0].passed and report.in_genie[0].passed
    wanted = reference_vectors(embedder(kind), TEXTS, "query")
    for form, limit in ((["--float"], 1e-4), ([], CLOSE), (["--compiled"], CLOSE)):
        found = cli("embed", project.output, *TEXTS, "--kind=query", *form)
        assert worst_error(found["embeddings"], wanted) < limit, form
        assert (
            found["tokens"][-1] == LENGTH and found["cut_tokens"][-1] > found["cut_tokens"][0] == 0
        )
        assert f"was cut after {LENGTH} tokens" in cli.stderr
    unprefixed = reference_vectors(embedder(kind), TEXTS)
    assert worst_error(found["embeddings"], unprefixed) > worst_error(found["embeddings"], wanted)
    assert cli("explain", project.output)["tensors"][0]["name"].endswith(".weight")


def test_the_commands_work_on_an_embedder(project, embedder, cli):
    planned = cli("plan", project.file)
    assert planned["embedder"]["time_per_text"]["SM8750"] and not planned["violations"]
    report = project.run()
    assert recomputed(project.run()) == set()
    assert report.retrieval.worst_cosine > 0.999
    assert cli("inspect", project.output)["embedder"]["vector_size"] == 64
    assert cli("compare", project.output, project.output, "--check")
    assert cli("profile", project.output, "--simulate")[0]["step_ms"] > 0
    with pytest.raises(InputError, match="qexport embed"):
        app(["generate", str(project.output), "Hi"], standalone_mode=False)

    libraries, program = library_path("Genie").parent, project.folder / "embed"
    build = ["cc", "-Wall", "-Werror", project.output / "app/embed.c", "-o", program]
    subprocess.run([*build, f"-L{libraries}", "-lGenie", f"-Wl,-rpath,{libraries}"], check=True)
    sample, settings = (
        (project.output / "sample_text.txt").read_text(),
        {"LD_LIBRARY_PATH": libraries},
    )
    printed = subprocess.check_output(
        [program, project.output, "text"], input=sample.encode(), env=settings
    )
    (line,) = (line for line in printed.splitlines() if line.startswith(b"["))
    vectors = [json.loads(line), json.loads((project.output / "sample_vector.json").read_text())]
    assert worst_error(vectors, reference_vectors(embedder(), [sample] * 2)) < CLOSE

    with serving(project, "--compiled") as client:
        options = {"model": "any", "input": TEXTS, "extra_body": {"input_type": "passage"}}
        reply = client.embeddings.create(**options)  # the client asks for base64
        wanted = reference_vectors(embedder(), TEXTS, "document")
        assert worst_error([each.embedding for each in reply.data], wanted) < CLOSE
        assert reply.data[-1].cut_tokens and not reply.data[0].cut_tokens
        for refused in ({"input": [[5, 6]]}, {"dimensions": 8}, {"input": " "}):
            with pytest.raises(openai.BadRequestError):
                client.embeddings.create(**options | refused)


def test_a_gate_stops_a_coarse_recipe_and_tune_finds_a_finer_one(project, cli):
    gate = "evaluation.min_cosine=0.999"
    with pytest.raises(QualityError, match=r"under evaluation\.min_cosine"):
        project.run("quantizer.preset=w4a16-block", gate, until="evaluate")
    found = cli("tune", project.file, f"--set={gate}", "--jobs=1")
    assert not found["candidates"][0]["passed"]
    assert found["chosen"]["retrieval"]["worst_cosine"] >= 0.999
    assert found["chosen"]["quantizer"]["preset"] == "w8a16"


def test_verification_finds_a_graph_that_pools_the_padding(project, cli, monkeypatch):
    monkeypatch.setattr(lowering, "_HIDDEN", 0.0)
    with pytest.raises(QualityError, match="Verification failed"):
        project.run("evaluation.tokens=0")


def test_the_users_queries_and_passages_are_scored(project, cli):
    rows = [{"query": f"Where is {n}?", "positive": [f"Parcel {n} is here."]} for n in range(60)]
    (file := project.folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shown = cli("data", project.file, f"--set=evaluation.prompts={file}")
    assert [text["text"] for text in shown["queries"]] == [f"query: {r['query']}" for r in rows]
    assert [t["text"] for t in shown["passages"]] == [f"passage: {r['positive'][0]}" for r in rows]


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("modules.json", "Normalize", "LSTM", "LSTM"),
        ("1_Pooling/config.json", '"mean"', '"max"', "Pooling is max"),
        ("config.json", '"gelu"', '"relu"', "hidden_act"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(project, embedder, cli, file, old, new, cause):
    edited = shutil.copytree(embedder(), project.folder / "edited") / file
    edited.write_text(edited.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        project.run(f"model.id={project.folder / 'edited'}", until="plan")


def test_init_writes_an_embedders_config_and_a_generators_key_is_refused(project, embedder, cli):
    app(["init", str(embedder()), "-o", str(project.file), "--force"], standalone_mode=False)
    assert cli("plan", project.file)["embedder"]["longest_text_tokens"] == LENGTH
    with pytest.raises(InputError, match=r"target\.speculation does not apply"):
        project.run("target.speculation=true", until="plan")


def test_the_top_ten_counts_the_passages_that_stay():
    angles = torch.arange(21) / 10
    original = torch.stack([angles.cos(), angles.sin()], 1)  # a query, and ever farther passages
    moved = original[[0, *range(1, 10), 20, *range(11, 20), 10]]
    assert score(original, moved, 1)[::2] == pytest.approx((0.5403, 0.9), abs=1e-4)
