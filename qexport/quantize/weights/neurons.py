"""Equalizes the columns of down_proj, the only linear whose input is not rotated."""

from qexport.model.sublayers.declarations import Neurons
from qexport.model.sublayers.modules import Weights, by_input, by_output

_MOST = 2.0  # A neuron's activations grow by its gain, and all neurons share one encoding.


def balance_neurons(weights: Weights, neurons: Neurons) -> None:
    """Divide each column of down_proj by its relative norm, and multiply up_proj's row by it.

    A row's scale must cover its largest weight, so columns of equal norm quantize best. up_proj
    loses nothing, since each of its rows has a separate scale. This is a form of cross-layer
    equalization (Nagel et al., 2019).
    """
    size = weights[f"{neurons.down}.weight"].norm(dim=0).clamp_(min=1e-20)
    gain = (size / size.median()).clamp_(1 / _MOST, _MOST)
    for name in by_input(weights, neurons.down):
        weights[name] /= gain
    for name in by_output(weights, neurons.up):
        weights[name].view(len(gain), -1).mul_(gain[:, None])
