"""Checkpoints that are stored quantized, saved by compressed-tensors."""

from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests import tiny

FOUR = {"num_bits": 4, "type": "int"}
SCHEMES = {
    "fp8 tensor": {"num_bits": 8, "type": "float", "strategy": "tensor"},
    "fp8 channel": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "fp8 block": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [16, 32]},
    "int8 channel": {"num_bits": 8, "type": "int", "strategy": "channel"},
    "int4 channel": FOUR | {"strategy": "channel"},
    "int4 group": FOUR | {"strategy": "group", "group_size": 32},
    "int4 asymmetric": FOUR | {"strategy": "group", "group_size": 32, "symmetric": False},
    "nvfp4": preset_name_to_scheme("NVFP4A16", ["Linear"]).weights,
    "mxfp4": preset_name_to_scheme("MXFP4A16", ["Linear"]).weights,
}


def save_compressed(folder, weights, ignore=(), model=None, compress=True, **groups):
    """Returns the floats that the library says the weights stand for."""
    model, floats = model or tiny.make_model(), {}
    groups |= {"group_0": QuantizationScheme(targets=["Linear"], weights=weights)}
    apply_quantization_config(
        model, QuantizationConfig(config_groups=groups, ignore=["lm_head", *ignore])
    )
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            args, weight, overall = scheme.weights, module.weight.data, None
            rows, columns = (*module.weight_scale.shape, 1)[:2]
            blocks = weight.view(rows, len(weight) // rows, columns, -1).transpose(1, 2).flatten(2)
            if hasattr(module, "weight_global_scale"):
                overall = module.weight_global_scale.copy_(generate_gparam(*weight.aminmax()))
            scale, zero = calculate_qparams(*blocks.aminmax(dim=-1), args, global_scale=overall)
            module.weight_scale.copy_(scale.view_as(module.weight_scale))
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.copy_(zero.view_as(module.weight_zero_point))
            floats[f"{name}.weight"] = fake_quantize(
                weight, scale, zero, args, global_scale=overall
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    if compress:
        compressor.compress_model(model)
    tiny.save(model, folder)
    compressor.update_config(folder)
    return floats
