"""QDQ ONNX to a QNN context binary, with the HTP compiler inside onnxruntime-qnn.

Call this in a child process only: the native libraries print, hold memory and can crash.
"""

import contextlib
import ctypes
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import onnxruntime_qnn
from onnx import helper
from onnxruntime import InferenceSession

from qexport.errors import CompilerError
from qexport.lower.switched_experts import JOIN
from qexport.qnn import interposer
from qexport.qnn.socs import Soc
from qexport.qnn.switching import switched_weights

_M_PERTURB = -6
_LOADER = "QNN"  # a provider of most other names loads no binary


def compile_binary(
    graphs: Sequence[Path], target: Soc, binary: Path, share_weights: bool = True
) -> dict[str, InferenceSession]:
    """Compile ONNX files from one folder into one binary, where they share their weights.

    Returns each graph's session on the emulator, by the file's stem. An x86 host cannot load a
    weight-shared binary, so these sessions are the only way to run it before it reaches a device.
    """
    onnxruntime.disable_telemetry_events()
    binary, graphs = binary.absolute(), [graph.absolute() for graph in graphs]
    sessions, first = {}, onnx.load(graphs[0], load_external_data=False).graph
    # The binary's bytes depend on the ONNX path as given, so give a bare name.
    with (
        tempfile.TemporaryDirectory(dir=binary.parent) as scratch,
        contextlib.chdir(graphs[0].parent),
        _zeroed_allocations() if _has_padded_weights(first) else contextlib.nullcontext(),
        interposer.plain_graph_names([graph.stem for graph in graphs]),
        contextlib.nullcontext() if share_weights else interposer.unshared_weights(),
        as_lowered(first),
    ):
        for graph in graphs:
            options = session_options(graph.stem, target.soc_model, target.vtcm_mb, Path(scratch))
            if len(graphs) > 1:
                options.add_session_config_entry("ep.share_ep_contexts", "1")
                if graph == graphs[-1]:
                    options.add_session_config_entry("ep.stop_share_ep_contexts", "1")
            try:
                sessions[graph.stem] = InferenceSession(graph.name, options, enable_fallback=False)
            except Exception as error:  # onnxruntime's errors share no base class
                if "Failed to write" in str(error) or not shutil.disk_usage(scratch).free:
                    raise OSError(errno.ENOSPC, str(error), str(binary)) from error
                raise CompilerError(f"{graph.stem}: {error}") from error
        (written,) = Path(scratch).glob("*.bin")
        _raise_if_full(written)
        shutil.move(written, binary)
    if _switches(first):  # until it is loaded anew, such a graph returns zeros
        sessions.clear()
        return {
            graphs[0].stem: load_binary(
                binary, first.name, first.input, first.output, target.soc_model
            )
        }
    return sessions


def _switches(graph: onnx.GraphProto) -> bool:
    return any(node.name.startswith(JOIN) for node in graph.node)


def as_lowered(graph: onnx.GraphProto) -> contextlib.AbstractContextManager[None]:
    """Give the context in which the provider must be given this graph."""
    return switched_weights() if _switches(graph) else contextlib.nullcontext()


@cache
def _loading_devices() -> list[Any]:
    onnxruntime.register_execution_provider_library(_LOADER, onnxruntime_qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == _LOADER]


def load_binary(
    binary: Path,
    name: str,
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
    soc_model: int,
) -> InferenceSession:
    """Open a binary that has one graph on the emulator."""
    ports = ([port.name for port in side] for side in (inputs, outputs))
    settings: dict[str, Any] = {
        "ep_cache_context": "context.bin",
        "embed_mode": 0,
        "source": _LOADER,
    }
    node = helper.make_node(
        "EPContext", next(ports), next(ports), name, domain="com.microsoft", **settings
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], name, inputs, outputs), opset_imports=opsets, ir_version=10
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    provider = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "soc_model": str(soc_model)}
    options.add_provider_for_devices(_loading_devices(), provider)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "context.bin").symlink_to(Path(binary).absolute())
        onnx.save(model, file := Path(folder, "context.onnx"))
        return InferenceSession(file, options, enable_fallback=False)


def _raise_if_full(file: Path) -> None:
    """Raise the disk error, if any, that truncated a file. The provider ignores it before 2.51."""
    size = file.stat().st_size
    with file.open("ab") as stream:
        stream.write(bytes(1 << 16))
    os.truncate(file, size)


def _has_padded_weights(graph: onnx.GraphProto) -> bool:
    """Tell whether a graph has 4-bit weights, or a float16 state and so float16 constants."""
    kinds = {tensor.data_type for tensor in graph.initializer}
    kinds |= {port.type.tensor_type.elem_type for port in graph.input}
    return bool(kinds & {onnx.TensorProto.INT4, onnx.TensorProto.FLOAT16})


@contextlib.contextmanager
def _zeroed_allocations() -> Iterator[None]:
    """Have malloc return zeroed memory.

    The compiler copies uninitialized padding into 4-bit and float16 weights. That would make each
    binary differ from the last, and ship stray bytes of this process's memory.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_PERTURB, 0xFF)  # glibc then fills allocations with ~0xFF, which is 0
    try:
        yield
    finally:
        libc.mallopt(_M_PERTURB, 0)


def session_options(
    graph: str, soc_model: int, vtcm_mb: int | None, scratch: Path, **more: str
) -> onnxruntime.SessionOptions:
    """Make options that compile one graph into `scratch`; `more` adds to the provider's own.

    It registers a provider under the graph's name, which a process can do only once for a name.
    """
    # The QNN graph's name starts with the provider's, which `plain_graph_names` looks for.
    onnxruntime.register_execution_provider_library(graph, onnxruntime_qnn.get_library_path())
    provider = {
        "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
        "soc_model": str(soc_model),
        "offload_graph_io_quantization": "0",
        "htp_graph_finalization_optimization_mode": "3",  # slowest to compile, fastest to run
        "enable_block_quant_weight_optimization": "1",  # block int4 becomes LPBQ
        **more,
    }
    if vtcm_mb is not None:
        provider["vtcm_mb"] = str(vtcm_mb)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_embed_mode", "0")
    options.add_session_config_entry("ep.context_file_path", str(scratch / f"{graph}_ctx.onnx"))
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == graph]
    options.add_provider_for_devices(devices, provider)
    return options
