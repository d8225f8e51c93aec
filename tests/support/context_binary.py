"""Runs a graph of an unshared context binary on the emulator. Use it in a child process only."""

import functools

import numpy as np
import onnxruntime
import onnxruntime_qnn
from onnx import helper


@functools.cache
def _devices():
    onnxruntime.register_execution_provider_library("QNN", onnxruntime_qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == "QNN"]


def load_graph(file, name, ports):
    """Return a function from the inputs to the outputs, by name. The file has this graph alone."""

    def declared(side):
        return [
            helper.make_tensor_value_info(
                tensor, helper.np_dtype_to_tensor_dtype(np.dtype(port["dtype"])), port["shape"]
            )
            for tensor, port in ports[side].items()
        ]

    with open(file, "rb") as stream:
        settings = {"ep_cache_context": stream.read(), "embed_mode": 1, "source": "QNN"}
    sides = list(ports["inputs"]), list(ports["outputs"])
    node = helper.make_node("EPContext", *sides, name, domain="com.microsoft", **settings)
    model = helper.make_model(
        helper.make_graph([node], name, declared("inputs"), declared("outputs")),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    provider = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "soc_model": "69"}
    options.add_provider_for_devices(_devices(), provider)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda inputs: dict(zip(sides[1], session.run(sides[1], inputs), strict=True))
