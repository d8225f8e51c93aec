"""No graph may depend on how a runtime rounds the inputs that it computes.

Those are the masks, the RoPE tables, the embeddings, the padding mask, and an adapter's weights and
strength. All are 16-bit, so the verification is run with each 16-bit input rounded in another way.
"""

import numpy as np
import pytest

from qexport.errors import QualityError
from qexport.lower.builder import GraphBuilder
from qexport.model.sublayers.declarations import MASK_ENCODING
from qexport.stages import verify
from tests.helpers import reference_model
from tests.qnn.roundings import WorstOfAllRoundings
from tests.support.lora import save_lora


@pytest.fixture
def other_roundings(monkeypatch):
    monkeypatch.setattr(verify, "Verifier", WorstOfAllRoundings)


@pytest.mark.parametrize(
    ("family", "inputs"),
    [
        ("qwen3_5", {"attention_mask", "linear_attn_mask", "position_ids_cos", "lora_alpha"}),
        ("gemma4", {"swa_attention_mask", "inputs_embeds"}),
    ],
)
def test_a_bundle_verifies_however_its_inputs_are_rounded(
    project, checkpoint, other_roundings, family, inputs
):
    folder, settings = checkpoint(family), ["target.context_length=96"]
    if "lora_alpha" in inputs:
        save_lora(reference_model(folder), project.folder / "lora", target_modules="all-linear")
        settings = [f"model.adapters.lora={project.folder / 'lora'}"]
    report = project.run(f"model.id={folder}", "evaluation.tokens=0", *settings)
    assert report.verification and all(check.passed for check in report.verification)
    manifest = (project.output / "manifest.json").read_text()
    assert all(f'"{name}"' in manifest for name in inputs)


def test_a_graph_that_tests_its_mask_for_zero_would_be_caught(
    project, other_roundings, monkeypatch
):
    def is_zero(graph, mask):
        zero = graph.constant(0, mask.encoding)
        inputs = [graph.dequantized(mask), graph.dequantized(zero)]
        graph.node("Equal", inputs, [result := graph.temporary()])
        return result

    monkeypatch.setattr(GraphBuilder, "is_visible", is_zero)
    with pytest.raises(QualityError, match="disagree with the simulation"):
        project.run("evaluation.tokens=0")


@pytest.mark.parametrize(("scale", "is_exact"), [(MASK_ENCODING[0], True), (100 / 65535, False)])
def test_a_visible_token_truncates_to_the_zero_point_in_any_order(scale, is_exact):
    """GenieX computes top * (0 - lowest) / range, in whichever order its compiler prefers."""
    span = 65535 * float(np.float32(scale))
    orders = [65535 * span / span, span * (65535 / span), span * (65535 * (1 / span))]
    orders += [65535 * (span * (1 / span)), 65535 * span * (1 / span)]
    assert all(int(steps) == 65535 for steps in orders) == is_exact
