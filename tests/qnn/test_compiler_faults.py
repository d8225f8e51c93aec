"""With a workaround turned off, the default verification must catch the compiler's fault."""

import pytest
import torch

from qexport.errors import QualityError
from qexport.ir import simulate
from qexport.lower import delta_rule, linear, ops
from qexport.lower.builder import GraphBuilder
from qexport.model.sublayers.attention import Attention
from qexport.quantize import layerwise
from tests import tiny
from tests.support.settings import IS_MENDED


def without_zero_points(patch):
    node = GraphBuilder.node

    def dropping(graph, op, inputs, outputs, **fields):
        is_weight = op == "DequantizeLinear" and "axis" in fields
        node(graph, op, inputs[:2] if is_weight else inputs, outputs, **fields)

    patch.setattr(GraphBuilder, "node", dropping)


def with_blocks_of_48(patch):
    patch.setattr(linear, "_LARGEST_BLOCK", 48)


def with_rows_of_any_length(patch):
    patch.setattr(linear, "_compilable", lambda weight: weight)


def with_the_norm_after_the_transpose(patch):
    project = Attention.project

    class Unnormalized:
        def __init__(self, heads, norm):
            self.permute = lambda *order: norm(heads.permute(*order))

    def deferring(attention, block, side, x):
        if not torch.compiler.is_exporting():
            return project(attention, block, side, x)
        heads = attention.heads if side == "q" else attention.kv_heads
        y = block.get_submodule(f"{side}_proj")(x).reshape(1, -1, heads, attention.head_dim)
        return Unnormalized(y, block.get_submodule(f"{side}_norm"))

    patch.setattr(Attention, "project", deferring)


def with_tanh(patch):
    patch.setitem(simulate._FUNCTIONS, "sigmoid", torch.tanh)
    patch.setitem(ops.RULES, "sigmoid", ops._same("Tanh"))


def with_narrowing_matmul(patch):
    patch.setitem(ops.RULES, "matmul", ops._same("MatMul"))


def with_float16_norms_by_head(patch):
    def normed(x, heads, size, gain, eps):
        return x.op("RMSNormalization", gain, epsilon=eps)

    patch.setattr(delta_rule._Float16, "normed", normed)


def with_unclamped_exponents(patch):
    patch.setattr(delta_rule._Float16, "exp", lambda x: x.op("Exp"))


def with_softplus(patch):
    patch.setattr(delta_rule, "_softplus", lambda x: x.op("Softplus"))


def blocks_of(size):
    return [f"quantizer.weights={{bits: 4, block_size: {size}}}", "quantizer.rounding=nearest"]


WIDE = {"hidden_size": 96, "intermediate_size": 192, "head_dim": 24}
WIDE_CACHE = ["quantizer.kv_cache.bits=16"]


@pytest.fixture
def verify(project, export_once, monkeypatch):
    monkeypatch.setattr(layerwise, "export_blocks", export_once.real)

    def run(model, *settings):
        quick = "evaluation.tokens=0", "calibration.tokens=256", f"model.id={model}"
        return project.run(*quick, *settings, until="verify", use_cache=False)

    return run


def assert_caught(verify, *arguments):
    with pytest.raises(QualityError, match="disagree with the simulation") as failure:
        verify(*arguments)
    prefill = failure.value.report.verification[0]
    assert (prefill.passed, prefill.ran) == (False, "alone on the emulator")


@pytest.mark.parametrize(
    ("turn_off", "family", "shape", "settings"),
    [
        (without_zero_points, "llama", {}, blocks_of("null")),
        (with_blocks_of_48, "llama", WIDE, blocks_of(48)),
        (with_rows_of_any_length, "llama", {"intermediate_size": 144}, blocks_of(16)),
        *[(with_narrowing_matmul, "llama", {}, WIDE_CACHE)] * (not IS_MENDED),
        (with_the_norm_after_the_transpose, "qwen3", {}, []),
        (with_tanh, "gemma2", {}, []),
        (with_float16_norms_by_head, "qwen3_5", {}, []),
    ],
)
def test_a_layer_alone_shows_the_fault(
    verify, checkpoint, monkeypatch, turn_off, family, shape, settings
):
    turn_off(monkeypatch)
    assert_caught(verify, checkpoint(family, **shape), *settings)


@pytest.mark.parametrize(
    ("turn_off", "log_rate", "step"), [(with_unclamped_exponents, 3, 4), (with_softplus, 1, -2)]
)
def test_a_fault_of_some_decays_shows_in_a_model_that_has_them(
    verify, tmp_path, monkeypatch, turn_off, log_rate, step
):
    model = tiny.make_model("qwen3_5")
    for name, parameter in model.named_parameters():
        if value := {"A_log": log_rate, "dt_bias": step}.get(name.rpartition(".")[2]):
            parameter.data.fill_(value)
        elif name.endswith("in_proj_a.weight"):
            parameter.data.mul_(0.1)
    folder = tiny.save(model, tmp_path / "decays")
    assert all(check.passed for check in verify(folder, *WIDE_CACHE).verification)
    turn_off(monkeypatch)
    assert_caught(verify, folder, *WIDE_CACHE)
