import pytest
import torch

from qexport.config.rules import Format
from qexport.quantize.weights.gptq import Hessian, round_gptq
from qexport.quantize.weights.rounding import round_nearest_

FORMATS = [Format(8), Format(4), Format(4, 16), Format(4, 48)]


def problem(tokens=2000):
    torch.manual_seed(0)
    inputs = torch.randn(tokens, 96) @ (torch.randn(96, 96) * torch.logspace(0, -1.5, 96)[:, None])
    return torch.randn(40, 96) * torch.rand(96), inputs


def assert_on_grid(weight, grid):
    steps = weight.view(*grid.scales.shape, -1) / grid.scales[..., None]
    torch.testing.assert_close(steps, steps.round(), atol=1e-3, rtol=0)
    half = 1 << grid.format.bits - 1
    assert -half <= steps.round().min() <= steps.round().max() < half
    levels = 16 * grid.scales / grid.scales.amax(1, keepdim=True)  # as the compiler derives LPBQ's
    torch.testing.assert_close(levels, levels.round().clamp(min=1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("form", FORMATS)
def test_gptq_halves_the_output_error_of_nearest_rounding(form):
    weight, inputs = problem()
    assert_on_grid(nearest := weight.clone(), round_nearest_(nearest, form))
    rounded, grid = round_gptq(
        weight, Hessian.factor(inputs.T @ inputs, len(inputs), form.block_size), form
    )
    assert_on_grid(rounded, grid)

    def error(candidate):
        return (inputs @ (candidate - weight).T).square().sum() / (inputs @ weight.T).square().sum()

    assert error(rounded) < 0.5 * error(nearest)
    assert grid.error == pytest.approx(error(rounded).item(), rel=0.4)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("fault", ["singular", "dead channel", "no input", "dead row"])
def test_degenerate_layers_still_round(form, fault):
    weight, inputs = problem(tokens=3 if fault == "singular" else 500)
    inputs[:, 5] *= fault != "dead channel"
    inputs *= fault != "no input"
    weight[7] *= fault != "dead row"
    rounded, grid = round_gptq(
        weight, Hessian.factor(inputs.T @ inputs, len(inputs), form.block_size), form
    )
    assert_on_grid(rounded, grid)
    assert (rounded - weight).norm() < 0.5 * weight.norm()


def test_solve_is_the_damped_inverse():
    weight, inputs = problem()
    moments = inputs.T @ inputs
    damped = moments + 0.03 * moments.diagonal().mean() * torch.eye(96)
    solved = Hessian.factor(moments, 960, 32).solve(weight)
    torch.testing.assert_close(solved @ damped, weight, atol=1e-3, rtol=0)
