"""What qexport is timed against: stock whole-model PT2E, and a plain float forward pass."""

import time
from pathlib import Path

import torch
import transformers
from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import (
    QuantizationSpec,
    Quantizer,
    annotate_input_qspec_map,
    annotate_output_qspec,
)

aten = torch.ops.aten
_COMPUTING = (aten.linear, aten.matmul, aten.add, aten.mul, aten.softmax, aten.silu)


class _W8A16(Quantizer):
    def annotate(self, model: torch.fx.GraphModule) -> torch.fx.GraphModule:
        activation = QuantizationSpec(
            torch.uint16, MinMaxObserver, 0, 65535, torch.per_tensor_affine
        )
        weight = QuantizationSpec(
            torch.int8, PerChannelMinMaxObserver, -127, 127, torch.per_channel_symmetric, ch_axis=0
        )
        for node in model.graph.nodes:
            op = getattr(node.target, "overloadpacket", None)
            if op in _COMPUTING and node.meta["val"].is_floating_point():
                annotate_output_qspec(node, activation)
            if op is aten.linear:
                annotate_input_qspec_map(node, node.args[1], weight)
        return model

    def validate(self, model: torch.fx.GraphModule) -> None:
        pass


def _load(model: str | Path, **options: object) -> torch.nn.Module:
    transformers.logging.disable_progress_bar()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, **options
    )
    loaded.config.use_cache = False
    return loaded.eval().requires_grad_(False)


def stock_pt2e(folder: Path) -> dict[str, float]:
    """Seconds for one graph of the whole model, with torchao's own observers."""
    model, ids = _load(folder, attn_implementation="eager"), torch.zeros(1, 128, dtype=torch.long)
    start = time.perf_counter()
    prepared = prepare_pt2e(torch.export.export(model, (ids,)).module(check_guards=False), _W8A16())
    seconds = {"export + prepare": time.perf_counter() - start}
    prepared(ids)
    start = time.perf_counter()
    convert_pt2e(prepared)
    return seconds | {"convert": time.perf_counter() - start}


def float_forward(model: str, windows: int, length: int) -> float:
    """Seconds for transformers to compute the logits, with the model loaded and warm."""
    loaded = _load(model)
    ids = torch.randint(loaded.config.vocab_size, (windows, 1, length))
    loaded(ids[0])
    start = time.perf_counter()
    for window in ids:
        loaded(window)
    return time.perf_counter() - start
