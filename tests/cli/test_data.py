"""`qexport data`, and the warnings about text."""

import json

from tests.helpers import reference_tokenizer


def write_records(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def test_it_shows_documents_tokens_and_fields(project, checkpoint):
    record = {"system": "Be brief.", "prompt": "[b]Hi", "answer": "Yes", "notes": "Checked twice."}
    file = write_records(project.folder / "task.jsonl", [record | {"id": 7}] * 2)
    settings = [f"--set=calibration.data={file}", f"--set=evaluation.prompts={file}"]
    result = project.cli("data", project.file, "--json", *settings)
    shown, tokenizer = json.loads(result.stdout), reference_tokenizer(checkpoint())
    text = "<s><|system|>Be brief.</s><|user|>[b]Hi</s><|assistant|>"
    assert [document["text"] for document in shown["calibration"]] == [f"{text}Yes</s>"] * 2
    assert shown["prompts"][0] == {"text": text, "ids": tokenizer.encode(text)[1:]}
    assert shown["fields"]["calibration"]["ignored"] == ["id", "notes"]
    assert (shown["stop_tokens"], shown["sample_prompt"][:11]) == ([1], "<s><|user|>")
    assert "calibration.data: the text in 'notes' goes unused" in result.stderr
    plain = project.cli("data", project.file, *settings).stdout
    assert "calibration: 2 documents" in plain
    assert "Fields used: answer, prompt, system" in plain
    assert text in plain


def test_plan_refuses_the_task_that_a_run_would(project):
    good = {"prompt": "Hello", "expected": "no"}
    file = write_records(project.folder / "task.jsonl", [good])
    command = "plan", project.file, "--json", f"--set=evaluation.prompts={file}"
    result = project.cli(*command)
    assert (result.returncode, json.loads(result.stdout)["violations"]) == (0, [])

    bad = [{"prompt": "a " * 45}, {"hint": "Say no"}, {"expected": "a " * 39}, {"expected": None}]
    write_records(file, [good | change for change in bad])
    result = project.cli(*command)
    violations = "\n".join(json.loads(result.stdout)["violations"])
    assert result.returncode == 2
    for cause in (
        "prompt 1 has too many tokens",
        "never see what is in 'hint'",
        "prompt 3 has an expected answer longer than",
        "prompt 4 has no expected answer",
    ):
        assert cause in violations


def test_what_the_template_leaves_out_is_said(project, checkpoint):
    tools = [{"type": "function", "function": {"name": "tide_table"}}]
    file = write_records(
        project.folder / "a.jsonl", [{"prompt": "Hi", "answer": "No", "tools": tools}] * 99
    )
    for family, is_said in (("llama", True), ("qwen3", False)):
        settings = f"model.id={checkpoint(family)}", f"calibration.data={file}"
        warnings = "\n".join(project.run(*settings, until="load").warnings)
        assert ("leaves out the data's tools" in warnings) == is_said
