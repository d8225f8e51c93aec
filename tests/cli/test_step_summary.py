"""The GitHub step summary has a run's figures, and none of the user's text or file names."""

import json

import pytest

from qexport.cli.run import run
from qexport.execution.session import Options

SECRETS = ["Zanzibar", "Quetzal", "Xylophone", "Cormorant", "Tapir", "Ibex"]


@pytest.mark.parametrize(
    ("match", "code", "shown"),
    [("regex", 0, "1 of 1 right"), ("exact", 2, "Error (exit code 2) about evaluation.prompts")],
)
def test_only_the_terminal_shows_the_task(project, monkeypatch, capsys, match, code, shown):
    record = {"prompt": "Zanzibar?", "expected": "|Quetzal", "id": "Ibex", "category": "Cormorant"}
    (task := project.folder / "Tapir.jsonl").write_text(
        json.dumps(record | {"Xylophone_source": "is not used"})
    )
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary := project.folder / "summary.md"))
    settings = [f"evaluation={{prompts: {task}, match: {match}, answer_tokens: 12, tokens: 0}}"]
    settings.append(f"output={project.output}")
    assert run([project.file], settings, Options(until="evaluate"), as_json=False) == code

    printed, text = "".join(capsys.readouterr()), summary.read_text()
    assert "Quetzal" in printed and "Xylophone" in printed
    assert shown in text and "Warning" in text
    assert [secret for secret in (*SECRETS, project.folder.name) if secret in text] == []
