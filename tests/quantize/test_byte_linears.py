"""Calibration's products of bytes, against float64 and against a calibration in float."""

import itertools

import pytest
import torch

from qexport.model import products
from qexport.quantize import byte_linears, stream
from qexport.quantize.byte_linears import ByteLinears
from tests.helpers import cached_model

pytestmark = pytest.mark.skipif(not products._HAS_ONEDNN, reason="needs oneDNN with AVX2")

TOKENS, ROWS, INPUTS = 64, 192, 320


@pytest.fixture
def x():
    """Tokens of very different sizes."""
    tokens = torch.randn(1, 1, TOKENS, INPUTS, generator=torch.manual_seed(0))
    return tokens * torch.logspace(-3, 3, TOKENS)[:, None]


@pytest.fixture
def weight():
    return torch.randn(ROWS, INPUTS, generator=torch.manual_seed(1))


def decibels_by_token(x, weight, linear=None):
    exact = x.double() @ weight.double().T
    noise = ((linear or ByteLinears())(x, weight) - exact).square().sum(-1)
    return -10 * (noise / exact.square().sum(-1) + 1e-30).log10().flatten()


def test_each_token_has_its_own_step_and_the_first_is_exact(x, weight):
    linear = ByteLinears()
    for tokens, own in itertools.product((x, x.flip(2)), (weight, weight.flip(0))):
        first, *others = decibels_by_token(tokens, own, linear)
        assert first > 100
        assert 30 < min(others) < max(others) < 45


@pytest.mark.parametrize("counts", [(TOKENS, 1, 7), (5, TOKENS)])
def test_a_packed_weight_serves_windows_of_any_length(x, weight, counts):
    linear = ByteLinears()
    for count in counts:
        assert decibels_by_token(x[:, :, :count], weight, linear).min() > 30


def test_the_largest_integers_do_not_saturate():
    signs = torch.tensor([1.0, -1.0]).repeat(TOKENS // 2)[:, None]
    weight = torch.tensor([127.0, -128.0]).repeat(ROWS // 2)[:, None].repeat(1, INPUTS)
    assert decibels_by_token(signs.repeat(1, INPUTS), weight).min() > 100


@pytest.mark.parametrize("tokens", [[5, 40], range(TOKENS)])
def test_an_outlier_does_not_drown_its_token(x, weight, monkeypatch, tokens):
    x[..., tokens, 7] = 200 * x[..., tokens, :].abs().amax(-1)
    weight[:, 7] = 0  # so the product is of the other channels alone
    assert decibels_by_token(x, weight)[tokens].min() > 100
    monkeypatch.setattr(byte_linears, "_MOST_CREST", INPUTS)
    assert decibels_by_token(x, weight)[tokens].min() < 3


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_zeros_stay_zeros_and_an_overflow_still_shows(x, weight, value):
    x[..., 9, :] = value
    product = ByteLinears()(x, weight)[0, 0]
    torch.testing.assert_close(product[9], x[0, 0, 9] @ weight.T, equal_nan=True)
    assert product[10].isfinite().all()


@pytest.mark.parametrize("family", ["llama3", "gemma2"])  # the second cannot be rotated
def test_ranges_are_those_of_a_float_calibration(project, checkpoint, monkeypatch, family):
    def scales(in_bytes):
        monkeypatch.setattr(stream, "SUITS_BYTES", in_bytes)
        cache = project.folder / f"bytes-{in_bytes}"
        project.run(f"model.id={checkpoint(family)}", until="convert", cache_dir=cache)
        encodings = cached_model(cache).block(2).encodings
        return {name: encoding.scale for name, encoding in encodings.items()}

    monkeypatch.setattr(byte_linears, "_NARROWEST", 0)
    monkeypatch.setattr(stream, "BYTE_CALIBRATION_TOKENS", 0)
    ours, floats = scales(True), scales(False)
    assert ours != floats
    assert ours == pytest.approx(floats, rel=0.08)
