"""Adapters that Genie switches at run time, against PEFT's merged models."""

import json
import shutil

import pytest
import torch

from qexport.commands.model_source import ModelSource
from qexport.commands.runtimes import open_runtime
from qexport.errors import InputError, QualityError
from qexport.execution.session import Options
from tests import tiny_text
from tests.helpers import decibels, in_genie, random_ids, reference_model, reference_tokenizer
from tests.support.lora import save_adapters, save_lora
from tests.support.settings import RIGHT_DB, UNSHARED, WRONG_DB

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# With so little rounding that only a wrong transformation of an adapter can show.
FOUR_BIT_METHODS = [
    "quantizer={preset: w4a16, kv_cache: {bits: 16}, rules: [{match: '*', weights: {bits: 8}}]}",
    "calibration.tokens=4096",
]


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama3", ["target.splits=2"]),
        ("phi3", [*FOUR_BIT_METHODS, "target.embedding=table"]),  # fused modules
        ("gemma3", ["target.context_length=96"]),  # with a sliding window
        ("qwen3_5", []),
    ],
)
def test_each_adapter_follows_its_merged_model(project, checkpoint, family, more):
    folder = checkpoint(family)
    settings, merged = save_adapters(project, folder)
    report = project.run(f"model.id={folder}", UNSHARED, *settings, *more)
    assert report.warnings == []
    assert [scores.quality.kl < 3 * report.quality.kl for scores in report.adapters.values()] == [
        True
    ] * 2

    prompt, answer = random_ids(21), random_ids(2, seed=1)
    applied = [
        {},
        {"adapter": "Support"},
        {"adapter": "legal"},
        {"adapter": "legal", "strength": 0},
    ]
    turns = [
        {"prompt": prompt, "force": [*answer, 1], "reset": True} | switch for switch in applied
    ]
    genie_logits = in_genie(project.output, turns=turns)["logits"].split(3)
    models = [reference_model(folder), merged["Support"], merged["legal"]]
    wanted = [model(torch.tensor([prompt + answer])).logits[0, 20:] for model in models]
    for logits, applied_index in zip(genie_logits, (0, 1, 2, 0), strict=True):
        ratios = [decibels(logits, other) for other in wanted]
        assert ratios.pop(applied_index) > max(RIGHT_DB, decibels(genie_logits[0], wanted[0]) - 5)
        assert max(ratios) < WRONG_DB
    assert (
        'GenieDialog_applyLora(dialog, "primary", "Support")'
        in (project.output / "README.md").read_text()
    )


def test_the_gate_the_task_and_chat_know_each_adapter(project, checkpoint):
    settings, merged = save_adapters(project, checkpoint())
    (project.folder / "task.jsonl").write_text('{"prompt": "Name a river.", "expected": "."}')
    task = [
        f"evaluation.prompts={project.folder}/task.jsonl",
        "evaluation.match=regex",
        "evaluation.answer_tokens=3",
    ]
    with pytest.raises(QualityError, match=r"Support: KL is .*legal: KL is") as failure:
        project.run(*settings, *task, "evaluation.max_kl=1e-9")
    written = json.loads((project.output.with_name("tiny.failed") / "report.json").read_text())
    assert written["adapters"]["legal"]["task"]["total"] == 1

    tokenizer, chat = (
        reference_tokenizer(checkpoint()),
        [{"role": "user", "content": "Name a river."}],
    )
    ids = torch.tensor(
        [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]]
    )
    for name, model in merged.items():
        answer = model.generate(ids, max_new_tokens=3, do_sample=False)[0, -3:]
        assert failure.value.report.adapters[name].answers[0]["float"] == tokenizer.decode(answer)
        with open_runtime(
            ModelSource(project.config(*settings)), Options(), "simulated", name
        ) as runtime:
            prefill_logits = runtime.prefix_cache.prefill(ids[0].tolist())[1]
        assert decibels(prefill_logits, model(ids).logits[0, -1]) > RIGHT_DB


def test_an_adapter_that_leaves_the_config_leaves_the_bundle(project, checkpoint):
    settings, _ = save_adapters(project, checkpoint())
    support = project.folder / "Support"
    save_lora(reference_model(checkpoint()), support, trained=False, embeddings=True)
    with pytest.raises(InputError, match=r"model\.adapters\.Support changes nothing"):
        project.run(*settings, "evaluation.tokens=0")
    save_lora(reference_model(checkpoint()), support, embeddings=True)
    project.run(*settings, "evaluation.tokens=0")
    project.run(settings[1], "evaluation.tokens=0", "target.verify=false")
    assert [folder.name for folder in (project.output / "adapters").iterdir()] == ["legal"]
    assert project.cli("inspect", project.output).returncode == 0


@pytest.mark.parametrize(
    ("part", "options"),
    [
        ("embedding", {"modules_to_save": ["embed_tokens"]}),
        ("embedding", {"target_modules": ["embed_tokens"]}),
        ("tokenizer", {}),
    ],
)
def test_what_cannot_be_switched_is_refused_by_name(project, checkpoint, part, options):
    save_lora(reference_model(checkpoint()), lora := project.folder / "lora", **options)
    if part == "tokenizer":
        tiny_text.save("qwen2", lora)
    with pytest.raises(
        InputError, match=rf"model\.adapters\.legal: its {part} .*model\.adapter\.$"
    ):
        project.run(f"model.adapters.legal={lora}", until="load")
    shutil.rmtree(lora)
    with pytest.raises(InputError, match=r"model\.adapters\.legal: .* is not a folder"):
        project.run(f"model.adapters.legal={lora}", until="plan")
