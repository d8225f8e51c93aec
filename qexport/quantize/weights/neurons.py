"""Evens out the columns of down_proj, the one linear whose inputs no rotation reaches."""

from qexport.model.sublayers.declarations import Neurons
from qexport.model.sublayers.modules import Weights, by_input, by_output

_MOST = 2.0  # a neuron's activations grow by its gain, and all neurons share one encoding


def balance_neurons(weights: Weights, neurons: Neurons) -> None:
    """Divide each column of down_proj, and multiply its row of up_proj, by the column's size.

    A row's scale must cover its largest weights, so columns of one size round best. It costs
    up_proj nothing, as each of its rows has a scale of its own.
    """
    size = weights[f"{neurons.down}.weight"].norm(dim=0).clamp_(min=1e-20)
    gain = (size / size.median()).clamp_(1 / _MOST, _MOST)
    for name in by_input(weights, neurons.down):
        weights[name] /= gain
    for name in by_output(weights, neurons.up):
        weights[name].view(len(gain), -1).mul_(gain[:, None])
