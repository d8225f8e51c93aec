"""From the tensors that lose most, to the settings that reach them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from qexport.config.presets import calibration_tokens
from qexport.config.schema import Config
from qexport.model.layout import EMBEDDING_TENSOR, HEAD_TENSOR
from qexport.report.results import TensorError


def advise(config: Config, tensors: Sequence[TensorError], wide_cache: bool) -> Iterator[str]:
    """Say what would reach the worst tensors.

    `tensors` has the worst first. `wide_cache` is whether the chips can have a 16-bit one.
    """
    worst, total = tensors[0], max(sum(tensor.kl for tensor in tensors), 1e-30)
    cause = "clipping" if worst.clipped else "rounding"
    yield (
        f"Worst tensor: {worst.name}. Its {worst.bits}-bit {cause} alone causes a KL of about "
        f"{worst.kl:.2g}, which is {worst.kl / total:.0%} of all tensors' sum."
    )
    remedy = _remedy(config, worst, wide_cache)
    if remedy is None:
        yield "No setting makes that tensor more exact."
    elif worst.bits == 4 and worst.layer is not None:
        rule = f'{{match: "{worst.name.removesuffix(".weight")}", weights: {{bits: 8}}}}'
        yield f"Most likely to help: {remedy}, or for it alone quantizer.rules: [{rule}]"
    else:
        yield f"Most likely to help: {remedy}"

    reached: dict[str | None, float] = defaultdict(float)
    for tensor in tensors:
        reached[_remedy(config, tensor, wide_cache)] += tensor.kl
    widest = max(reached, key=reached.__getitem__)
    if widest and widest != remedy:
        yield f"Other tensors add up to more, {reached[widest] / total:.0%}. For them: {widest}"


def _remedy(config: Config, tensor: TensorError, wide_cache: bool) -> str | None:
    """Choose the first change that applies, on a ladder that starts with the cheapest on the
    device.
    """
    recipe = config.quantizer
    enough = calibration_tokens(recipe.rounding, recipe.effort)
    rotate = not recipe.rotate, "quantizer.rotate: true"
    gptq = recipe.rounding == "nearest", "quantizer.rounding: gptq"
    more_tokens = config.calibration.tokens < enough, f"calibration.tokens: {enough}"
    if tensor.clipped:
        ladder = [
            (recipe.activations.observer == "mse", "quantizer.activations.observer: minmax"),
            more_tokens,
            (True, "calibration.data: text like the evaluation's"),
        ]
    elif tensor.kind == "cache":
        ladder = [rotate, (tensor.bits == 8 and wide_cache, "quantizer.kv_cache.bits: 16")]
    elif tensor.kind == "activation":
        ladder = [rotate]
    elif tensor.name == EMBEDDING_TENSOR:
        ladder = [(tensor.bits == 8, "quantizer.embedding.bits: 16"), rotate]
    elif tensor.bits == 4 and tensor.name == HEAD_TENSOR:
        ladder = [(True, "quantizer.head.bits: 8")]
    elif tensor.layer is None and tensor.name != HEAD_TENSOR:  # a tower's
        ladder = [(tensor.bits == 4, "8 bits in quantizer.rules")]
    elif tensor.bits == 4:
        by_channel = recipe.weights.bits == 4 and not recipe.weights.block_size
        average = f"quantizer.average_bits: {min((recipe.average_bits or 4) + 0.5, 8):g}"
        ladder = [
            *(gptq, rotate, more_tokens),
            (by_channel, "quantizer.preset: w4a16-block"),
            (True, average if recipe.weights.bits == 4 else "8 bits in quantizer.rules"),
        ]
    else:
        ladder = [rotate, gptq] if tensor.bits == 8 else []
    return next((change for applies, change in ladder if applies), None)
