"""Names a quantized layer's tensors after the Hugging Face modules that users know."""

from collections.abc import Callable

from qexport.ir.block import MOVES, QuantizedBlock
from qexport.model.spec import ModelSpec
from qexport.model.sublayers.encoder_attention import QKV
from qexport.model.sublayers.modules import COMPANDER
from qexport.model.vision import VisionSpec
from qexport.report.results import TensorKind


def weight_name(spec: ModelSpec, layer: int, parameter: str) -> str:
    owner, _, rest = parameter.partition(".")
    if owner in spec.layer_kinds[layer].linears:
        return f"{spec.module_name(layer, owner)}.{rest}"
    return f"model.layers.{layer}.{spec.family.norms.get(owner, owner)}.{rest}"


def activation_names(
    spec: ModelSpec, layer: int, block: QuantizedBlock
) -> dict[str, tuple[str, TensorKind]]:
    """Map each of the block's values to its name in reports, and its kind.

    All heads share one name, and so do the intermediate values between a sublayer's linears.
    """
    kind, prefix = spec.layer_kinds[layer], f"model.layers.{layer}"
    producers = {name: op for op in block.ops for name in op.outputs}

    def computed(name: str) -> list[str]:
        """Trace `name` back through reshapes and concatenations to the computed values."""
        if (op := producers.get(name)) is None:
            return []
        return [n for read in op.inputs for n in computed(read)] if op.target in MOVES else [name]

    names: dict[str, str] = {}
    linear, residual = next(iter(kind.linears)), "hidden"  # the last of each so far
    has_compander = any(name.startswith(COMPANDER) for name in block.weights)
    compander_output = block.outputs[0] if has_compander else None
    for op in block.ops:
        result, owners = op.outputs[0], {name.partition(".")[0] for name in op.inputs}
        owner = next((name for name in kind.linears if name in owners), None)
        if owner and f"{owner}.weight" in op.inputs:
            linear = owner
            for name in computed(op.inputs[0]):
                if not names[name].endswith((".residual", ".input")):
                    names[name] = f"{spec.module_name(layer, owner)}.input"
        sublayer = kind.owner(linear)
        if op.target == "add" and residual in op.inputs:
            residual, names[result] = result, f"{prefix}.residual"
        elif owners & {sublayer.stream_gain, COMPANDER} or result == compander_output:
            names[result] = f"{prefix}.residual"
        elif op.target == "masked_softmax":
            names[op.inputs[0]] = names[result] = f"{prefix}.{sublayer.module}.scores"
        elif owner or linear == sublayer.output_projection:
            names[result] = f"{spec.module_name(layer, owner or linear)}.output"
        else:
            names[result] = f"{prefix}.{sublayer.module or sublayer.name}.activations"
    found: dict[str, tuple[str, TensorKind]] = {
        n: (label, "activation") for n, label in names.items()
    }
    for tensor, output in zip(kind.carried, block.outputs[1:], strict=True):
        if tensor.is_state or tensor.kv_source_layer is not None:
            continue
        module = next(sublayer.module for sublayer in kind.sublayers if tensor in sublayer.tensors)
        cache: tuple[str, TensorKind] = f"{prefix}.{module}.{tensor.output}_cache", "cache"
        found |= dict.fromkeys(computed(output), cache)
    return found


def vision_names(
    vision: VisionSpec, number: int, block: QuantizedBlock
) -> tuple[dict[str, tuple[str, TensorKind]], Callable[[str], str]]:
    """Name a vision block's weights and values. A value is named after the preceding module."""
    modules, names = dict(vision.modules(number)), {}
    modules |= dict.fromkeys(QKV, modules["qkv"]) if "qkv" in modules else {}
    module = next(iter(modules.values()))
    for op in block.ops:
        owners = (name.partition(".")[0] for name in op.inputs if name in block.weights)
        module = next((modules[owner] for owner in owners if owner in modules), module)
        is_attention = module.endswith(("v_proj", "qkv")) and op.target != "linear"
        name = f"{module.rpartition('.')[0]}.activations" if is_attention else f"{module}.output"
        names[op.outputs[0]] = name

    def of_weight(parameter: str) -> str:
        owner, dot, rest = parameter.partition(".")
        return f"{modules.get(owner, owner)}{dot}{rest}"

    return {value: (name, "activation") for value, name in names.items()}, of_weight
