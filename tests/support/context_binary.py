"""Runs a graph of an unshared context binary on the emulator. Use it in a child process only."""

import numpy as np
from onnx import helper

from qexport.qnn.compiler import load_binary


def load_graph(file, name, ports):
    """Return a function from the inputs to the outputs, by name. The file has this graph alone."""

    def declared(side):
        return [
            helper.make_tensor_value_info(
                tensor, helper.np_dtype_to_tensor_dtype(np.dtype(port["dtype"])), port["shape"]
            )
            for tensor, port in ports[side].items()
        ]

    session = load_binary(file, name, declared("inputs"), declared("outputs"), soc_model=69)
    outputs = list(ports["outputs"])
    return lambda inputs: dict(zip(outputs, session.run(outputs, inputs), strict=True))
