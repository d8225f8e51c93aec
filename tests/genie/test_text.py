"""The text that the real Genie reads and prints, against transformers."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from qexport.errors import InputError
from qexport.genie import text as genie_tokenizer
from tests.helpers import assert_genie_text, in_genie, reference_tokenizer
from tests.support.settings import FAMILY_OF

pytestmark = pytest.mark.shares_exports

CONFIGS = Path(__file__).parent.parent.parent / "configs"
# test_vision.py and test_embedders.py have the others.
TEXT_CONFIGS = sorted(f for f in CONFIGS.glob("*.yaml") if f.stem not in ("smolvlm", "minilm"))
QUICK = ["target.weight_sharing=false", "target.verify=false", "evaluation.tokens=0"]


@pytest.mark.parametrize("file", TEXT_CONFIGS, ids=lambda file: file.stem)
def test_every_shipped_config_gives_the_right_text(project, checkpoint, file):
    """Its recipe and chip, on a tiny model of its family, with lengths that suit the emulator."""
    shipped = yaml.safe_load(file.read_text())
    (family,) = (family for name, family in FAMILY_OF.items() if name in shipped["model"]["id"])
    folder = checkpoint(family)
    project.file = file
    lengths = ["target.context_length=128", "target.prefill_length=32", "calibration.tokens=256"]
    project.run(f"model.id={folder}", *QUICK, *lengths, "target.speculation_prompts=8")
    assert_genie_text(project.output, folder, family)


def test_genie_loads_a_table_when_the_prefill_length_equals_the_hidden_size(project, checkpoint):
    lengths = ["target.context_length=256", "target.prefill_length=96"]
    assert project.run("target.embedding=table", *QUICK, *lengths).warnings == []
    assert list(project.output.glob("embedding*.raw"))
    assert_genie_text(project.output, checkpoint(), "llama")


def test_a_table_that_genie_could_not_load_stays_in_the_graphs(project, checkpoint):
    """The hidden size is 96."""
    lengths = ["target.context_length=160", "target.prefill_length=128"]
    (warning,) = project.run("target.embedding=table", *QUICK, *lengths).warnings
    assert "stays in the graphs" in warning
    assert_genie_text(project.output, checkpoint(), "llama")


def test_the_checkpoints_own_decoder_would_lose_the_spaces(project, checkpoint, monkeypatch):
    folder = checkpoint("phi3")
    with monkeypatch.context() as patch:
        patch.setattr(genie_tokenizer, "_per_token", lambda decoder: decoder)
        with pytest.raises(InputError, match="Genie would print"):
            project.run(f"model.id={folder}", until="load")
    project.run(f"model.id={folder}", *QUICK)
    shutil.copy(folder / "tokenizer.json", project.output)
    ids = reference_tokenizer(folder).encode("the ferry left", add_special_tokens=False)
    result = in_genie(project.output, turns=[{"prompt": "Hi", "force": [*ids, 1]}])
    assert result["answers"] == ["theferryleft"]


def test_a_tokenizer_that_genie_would_read_otherwise_is_refused(project, monkeypatch):
    def without_merges(tokenizer):
        saved = json.loads(tokenizer.to_json())
        saved["model"]["merges"] = []
        return json.dumps(saved)

    monkeypatch.setattr(genie_tokenizer, "for_genie", without_merges)
    with pytest.raises(InputError, match="into other tokens"):
        project.run(until="load")
