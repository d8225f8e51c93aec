"""`qexport data`, and the warnings about text."""

import json

from tests.helpers import reference_tokenizer
from tests.tiny_text import corpus_texts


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


def test_only_the_users_own_text_counts_as_overlap(project):
    system, *texts = (text[:500] for text in corpus_texts("evaluation")[:9])

    def warnings(*halves):
        for name, half in zip(("calibration", "evaluation"), halves, strict=True):
            chats = [{"system": system, "prompt": text, "answer": "Yes"} for text in half]
            write_records(project.folder / f"{name}.jsonl", chats)
        files = [
            f"{name}.data={project.folder}/{name}.jsonl" for name in ("calibration", "evaluation")
        ]
        return "\n".join(project.run(*files, "evaluation.tokens=900", until="load").warnings)

    assert "overlaps" not in warnings(texts[:4], texts[4:])
    assert "overlaps" in warnings(texts[:2], texts[:3])


def test_what_the_template_leaves_out_is_said(project, checkpoint):
    tools = [{"type": "function", "function": {"name": "tide_table"}}]
    file = write_records(
        project.folder / "a.jsonl", [{"prompt": "Hi", "answer": "No", "tools": tools}]
    )
    for family, is_said in (("llama", True), ("qwen3", False)):
        settings = f"model.id={checkpoint(family)}", f"calibration.data={file}"
        warnings = "\n".join(project.run(*settings, until="load").warnings)
        assert ("leaves out the data's tools" in warnings) == is_said
