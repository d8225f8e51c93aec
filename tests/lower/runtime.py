"""Runs lowered graphs with ONNX Runtime's CPU kernels, which share no code with the simulation."""

import onnxruntime
import torch

CPU = torch.device("cpu")


def run_onnx(file, feed):
    """Each node as it is written: the optimizer would swap in integer kernels."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feed), strict=True))
