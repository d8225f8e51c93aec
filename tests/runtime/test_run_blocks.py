import torch
from torch import nn

from qexport.runtime.blocks import run_blocks, run_blocks_backward


def test_both_passes_agree_with_autograd_on_the_whole_network():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(6, 6), nn.Tanh()).requires_grad_(False) for _ in range(3)]
    windows, gains = [torch.randn(1, 1, tokens, 6) for tokens in (4, 2)], [1.0, -3.0]
    inputs, order = [windows], []

    def forward(block, number, hidden, gain):
        return block(hidden) * gain

    def backward(block, number, hidden, gradient, gain):
        return torch.autograd.grad(forward(block, number, hidden, gain), hidden, gradient)[0]

    def keep(block, number, outputs):
        inputs.append(outputs)

    outputs = run_blocks(blocks.__getitem__, 3, windows, gains, forward, after_block=keep)
    seeds = [torch.randn_like(output) for output in outputs]
    gradients = run_blocks_backward(
        blocks.__getitem__, inputs[:-1], seeds, gains, backward, lambda _, n: order.append(n)
    )
    assert order == [2, 1, 0]
    for x, gain, output, seed, got in zip(windows, gains, outputs, seeds, gradients, strict=True):
        wanted = blocks[2](blocks[1](blocks[0](x.requires_grad_()) * gain) * gain) * gain
        torch.testing.assert_close(output, wanted)
        torch.testing.assert_close(got, torch.autograd.grad(wanted, x, seed)[0])
