"""The very files that ship: their binaries read back, and their config run in Genie as text."""

import json
import subprocess
from dataclasses import replace

import pytest
import torch

from qexport import qairt
from qexport.errors import CompilerError, InputError, QualityError
from qexport.qnn.backends import local
from qexport.stages import runtime_files
from qexport.stages.compile import CompileTask
from tests.helpers import (
    decibels,
    in_genie,
    random_ids,
    reference_model,
    reference_tokenizer,
    simulated_logits,
)
from tests.support.lora import save_adapters
from tests.support.settings import IS_MENDED

pytestmark = pytest.mark.shares_exports

QUICK = ["evaluation.tokens=0", "target.verify=false"]
IN_GENIE = [*QUICK, "target.verify_in_genie=true", "target.context_length=128"]
UNSHARED = "target.weight_sharing=false"


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        (
            "llama3",
            ["target.splits=3", "target.context_length=1100", "target.embedding=table"],
        ),  # with a shorter rung
        ("phi3", ["target.embedding=table", "chat.sampler={temperature: 0.8}"]),
        (
            "qwen3",
            ["target.embedding=table", "target.runtime=genie", "quantizer.preset=w4a16-block"],
        ),
        ("gemma3", ["target.soc=X Elite"]),  # with sliding caches
        ("qwen2", ["chat.grammar={regex: 'yes|no'}", UNSHARED]),
        ("llama2", ["adapters"]),
        ("llama", ["target.soc=SA8295P"]),
    ],
)
def test_every_kind_of_bundle_holds_two_turns_in_genie(project, checkpoint, family, kind):
    folder = checkpoint(family)
    kind = save_adapters(project, folder)[0] if kind == ["adapters"] else kind
    report = project.run(f"model.id={folder}", *IN_GENIE, *kind)
    ((turns, decibels),) = [(check.turns, check.sqnr_db) for check in report.in_genie]
    assert turns == 2
    assert decibels > 25
    manifest = json.loads((project.output / "manifest.json").read_text())
    assert len(project.binaries()) == (
        2 if UNSHARED in kind else manifest["config"]["target"]["splits"]
    )
    if family == "llama3":
        assert manifest["context_lengths"] == [512, 1100]


def test_a_wrong_config_or_turn_fails_in_genie_and_writes_no_bundle(project, monkeypatch):
    real = runtime_files.dialog_config
    faults = {
        "its outputs are at": {"engine": {"model": {"positional-encoding": {"rope-theta": 3e5}}}},
        "not at the stop token": {"context": {"eos-token": [5]}},
    }
    for fault, change in faults.items():
        with monkeypatch.context() as patch:
            patch.setattr(
                runtime_files,
                "dialog_config",
                lambda *a, c=change: runtime_files.merged(real(*a), c),
            )
            with pytest.raises(QualityError, match=fault):
                project.run(*IN_GENIE)
    assert not project.output.exists()


def test_inspect_finds_a_binary_that_is_not_what_the_manifest_says(project):
    project.run(*QUICK)
    assert "Each binary has the manifest's chip" in project.cli("inspect", project.output).stdout
    file = project.output / "manifest.json"
    manifest = json.loads(file.read_text())
    manifest["soc_model"] = 57
    graph = manifest["graphs"]["token_ar1_cl64_1_of_1"]
    graph["outputs"]["logits"]["encoding"]["scale"] *= 1.001
    graph["inputs"]["past_key_1_in"]["shape"][3] += 1
    del graph["inputs"]["input_ids"]
    manifest["graphs"]["prompt_ar16_cl64_1_of_1"]["qnn_name"] += "_0"
    file.write_text(json.dumps(manifest))
    done = project.cli("inspect", project.output, "--json")
    (faults,) = json.loads(done.stdout)["binaries"].values()
    words = (
        "soc_model is 69",
        "list of graphs",
        "input_ids",
        "shape of past_key_1_in",
        "encoding of logits",
    )
    assert done.returncode == 3
    assert [word in fault for word, fault in zip(words, faults, strict=True)] == [True] * 5

    (project.output / "model_1_of_1.bin").write_bytes(b"not a binary" * 99)
    (faults,) = json.loads(project.cli("inspect", project.output, "--json").stdout)[
        "binaries"
    ].values()
    assert faults == ["it is not a QNN context binary"]


def test_a_run_refuses_a_binary_that_is_not_the_one_asked_for(project, monkeypatch):
    real = CompileTask.of

    def for_another_compiler(*arguments):
        return replace(real(*arguments), qairt="2.40")

    monkeypatch.setattr(CompileTask, "of", for_another_compiler)
    with pytest.raises(CompilerError, match="not the binary that was asked for: its QAIRT is"):
        project.run(*QUICK)
    assert not project.output.exists()


def test_a_reset_works_once_a_conversation_has_outgrown_the_shortest_graph(project, checkpoint):
    layout = ["target.embedding=table", "target.splits=3"]  # the head alone, as in a large model
    project.run(*QUICK, UNSHARED, "target.context_length=[64, 160]", *layout)
    turns = [{"prompt": random_ids(n), "force": [20, 1], "reset": True} for n in (95, 20, 95)]
    first, short, again = in_genie(project.output, turns=turns)["logits"].chunk(3)
    wanted = reference_model(checkpoint())(torch.tensor([[*random_ids(20), 20]])).logits[0, -2:]
    assert decibels(short, wanted) > 22
    assert decibels(again, first) > 40
    if qairt.release(local.qairt_version()) in ("2.49", "2.50"):
        config = json.loads((file := project.output / "genie_config.json").read_text())
        del config["dialog"]["engine"]["longcontext"]
        file.write_text(json.dumps(config))
        with pytest.raises(AssertionError, match="exceeded budget"):
            in_genie(project.output, turns=turns)


def test_genie_gives_the_acceptance_tests_answer(project, checkpoint, monkeypatch):
    monkeypatch.setattr("qexport.stages.sample._MOST_TOKENS", 32)  # so the context ends it
    question = "Where is the ferry?"
    project.run(
        *QUICK,
        UNSHARED,
        f"chat.sample_prompt={question}",
        "quantizer.kv_cache.bits=16",
        "target.context_length=34",
    )
    prompt, answer = (
        (project.output / f"sample_{part}.txt").read_text() for part in ("prompt", "answer")
    )
    assert prompt == f"<s><|user|>{question}</s><|assistant|>"
    tokenizer = reference_tokenizer(checkpoint())
    ids = asked = tokenizer.encode(prompt, add_special_tokens=False)
    while len(ids) < 34:
        ids = [*ids, int(simulated_logits(project.cache, checkpoint(), ids)[-1].argmax())]
    assert answer == tokenizer.decode(ids[len(asked) :]).rstrip("\ufffd")
    assert json.dumps(answer, ensure_ascii=False) in (project.output / "README.md").read_text()
    assert in_genie(project.output, turns=[{"prompt": asked}], max_tokens=3)["answers"] == [
        ids[len(asked) :][:3]
    ]
    with pytest.raises(InputError, match=r"chat.sample_prompt has \d+ tokens"):
        project.run(f"chat.sample_prompt={question * 20}")


@pytest.mark.parametrize(
    ("family", "kind", "keeps"),
    [
        ("qwen3", ["target.embedding=table"], True),
        ("llama2", ["target.context_length=[48, 160]"], False),
        ("gemma3", ["chat.system_prompt=Be brief."], True),  # within its sliding window
    ],
)
def test_a_saved_system_prompt_is_restored_as_the_readme_says(
    project, checkpoint, family, kind, keeps
):
    folder = checkpoint(family, **({"sliding_window": 32} if family == "gemma3" else {}))
    system = "chat.system_prompt=" + "Answer as the ferry's captain would, and be brief. " * 2
    report = project.run(
        f"model.id={folder}", *QUICK, UNSHARED, "target.context_length=160", system, *kind
    )
    readme = (project.output / "README.md").read_text()
    rest = json.loads(readme.partition("    rest: ")[2].partition("\n")[0])
    start = (project.output / "first_turn.txt").read_text().removesuffix(rest)
    assert "brief" in start
    assert ("can be kept from launch to launch" in readme) == keeps

    chat = [
        {"role": "system", "content": report.config["chat"]["system_prompt"]},
        {"role": "user", "content": "Why?"},
    ]
    ids = reference_tokenizer(folder).apply_chat_template(chat, add_generation_prompt=True)[
        "input_ids"
    ]
    wanted = reference_model(folder)(torch.tensor([[*ids, 20, 21]])).logits[0, -3:]
    (saved := project.folder / "saved").mkdir()
    turn = {"prompt": rest.replace("{prompt}", "Why?"), "part": 3, "force": [20, 21, 1]}
    saving, restored = (
        {"prompt": start, "part": 1, "save": str(saved)},
        turn | {"restore": str(saved)},
    )
    result = in_genie(project.output, turns=[saving, restored, restored, turn | {"reset": True}])
    first, again, without = (decibels(logits, wanted) for logits in result["logits"][-9:].chunk(3))
    assert min(first, again) > 22 > 15 > without
    next_launch = in_genie(project.output, turns=[restored])["logits"]
    assert (decibels(next_launch, wanted) > 22) == (keeps or IS_MENDED)


def test_the_c_example_holds_a_conversation(project):
    settings = ["target.embedding=table", "target.context_length=96", "target.platform=linux"]
    genie = "target.genie={max-num-tokens: 5, engine: {backend: {QnnHtp: {poll: false}}}}"
    project.run(*QUICK, UNSHARED, *settings, genie)
    source, program = project.output / "app" / "chat.c", project.folder / "chat"
    libraries = qairt.library_path("Genie").parent
    linking = [f"-L{libraries}", "-lGenie", f"-Wl,-rpath,{libraries}"]
    subprocess.run(
        ["cc", "-std=c99", "-Wall", "-Wextra", "-Werror", source, "-o", program, *linking],
        check=True,
    )
    lines = b"Hello\n" + b"Far too long. " * 30 + b"\nWhy?\n/reset\nWhy?\n"
    done = subprocess.run([program, project.output], input=lines, capture_output=True, check=True)
    assert done.stderr.count(b"the prompt is too long") == 1

    first, later = "<s><|user|>{}</s><|assistant|>", "</s><|user|>{}</s><|assistant|>"
    turns = [
        {"prompt": first.format("Hello")},
        {"prompt": later.format("Why?")},
        {"prompt": first.format("Why?"), "reset": True},
    ]
    answers = in_genie(project.output, turns=turns, max_tokens=5)["answers"]
    assert answers[1] != answers[2]
    assert done.stdout.decode(errors="replace").endswith(
        "".join(f"{answer.removeprefix(' ')}\n" for answer in answers)
    )
