"""How long each stage of a cold run takes on the CPU, from its work and this machine's pace.

The constants are seconds on the reference machine. docs/performance.md compares them with runs.
"""

from collections.abc import Iterator, Mapping

from qexport.config.presets import BYTE_CALIBRATION_TOKENS
from qexport.execution import host
from qexport.plan.pace import Pace
from qexport.plan.planner import Binary, Plan

_OF_PEAK = 0.8  # the share of the measured rate that a layer's products reach
_PER_SCORE, _PER_ACTIVATION = 3.5e-9, 9e-9  # softmax, norms and observers, on one core
_FLOAT_SIDE_BESIDE = 0.2  # the share of evaluation's time that calibration loses to its float side
_HOUR = 3600


def stage_seconds(plan: Plan, pace: Pace, jobs: int, memory: int) -> dict[str, float]:
    """As the report times them: stages that overlap each count in full."""
    spec, config, slow = plan.spec, plan.config, pace.slowness
    weights = sum(size.parameters for size in plan.sizes.values())
    # Block weights are transposed as they are written.
    lower_per_weight = 7e-9 if config.quantizer.weights.block_size else 3e-9
    binaries = [binary for target in plan.targets for binary in target.binaries]
    fitting = memory // max(binary.compile_memory for binary in binaries)
    at_once = max(min(jobs, len(binaries), fitting), 1)
    evaluating = _evaluate(plan, pace) if config.evaluation.tokens else 0
    beside_calibration = _FLOAT_SIDE_BESIDE * evaluating if jobs > 1 else 0
    seconds = {
        "load": slow * (1.7 + 2.7e-9 * weights),
        "export": slow * (4.3 + len(set(spec.layer_kinds))),
        "calibrate": _calibrate(plan, pace) + beside_calibration,
        "convert": slow * (0.05 * len(spec.layers) + 7.5e-9 * weights),
        "evaluate": evaluating,
        "lower": slow * (1.2 + lower_per_weight * weights / min(jobs, len(plan.splits))),
    }
    if plan.backend.RUNS_HERE:
        seconds["compile"] = slow * sum(_compile(plan, binary) for binary in binaries) / at_once
        if config.target.verify:
            emulated = sum(binary.verify_seconds for binary in binaries) / at_once
            seconds["verify"] = slow * (6 + 1.5e-8 * weights + emulated)
    return {stage: round(took, 1) for stage, took in seconds.items() if took}


def _forward(plan: Plan, pace: Pace, flops: float, length: int) -> float:
    """One token through every layer, in a window of `length`."""
    spec = plan.spec
    scores = spec.num_attention_heads * length
    products = 2 * spec.layer_parameters / flops + 4 * scores * spec.head_dim / pace.flops
    rest = scores * _PER_SCORE + (spec.intermediate_size + spec.hidden_size) * _PER_ACTIVATION
    return len(spec.layers) * (products / _OF_PEAK + rest * pace.slowness / host.threads())


def _calibrate(plan: Plan, pace: Pace) -> float:
    spec, calibration, layers = plan.spec, plan.config.calibration, len(plan.spec.layers)
    gptq = plan.config.quantizer.rounding == "gptq"
    in_bytes = not gptq and calibration.tokens >= BYTE_CALIBRATION_TOKENS
    flops = pace.byte_flops if in_bytes else pace.rough_flops
    passes = calibration.tokens * _forward(plan, pace, flops, calibration.sequence_length)
    head = spec.vocab_size * spec.hidden_size
    reading = pace.slowness * 2.5e-8 * (layers * spec.layer_parameters + 3 * head)
    if not gptq:
        return reading + passes * (1 + len(plan.switchable))
    hidden, inner = spec.hidden_size, spec.intermediate_size
    moments = calibration.tokens * (inner**2 + inner * hidden + 6 * hidden**2) / pace.rough_flops
    factoring = (inner**3 / 3 + 2 * hidden * inner**2 + 7 * hidden**3) / (0.4 * pace.flops)
    columns = sum(inputs for _, inputs in spec.linear_shapes.values())
    rounding = pace.slowness * (1e-7 * spec.layer_parameters + 6e-5 * columns)
    fitting = layers * (moments / _OF_PEAK + factoring + rounding) + pace.slowness * 1e-7 * head
    return reading + passes * (1.7 + len(plan.switchable) / 2) + fitting


def _evaluate(plan: Plan, pace: Pace) -> float:
    """Both sides, for the base model and each switchable adapter."""
    spec, evaluation = plan.spec, plan.config.evaluation
    context, length = plan.config.target.context_lengths[-1], evaluation.sequence_length
    layers = max(evaluation.tokens - length, 0) * _forward(plan, pace, pace.flops, length)
    layers += context * _forward(plan, pace, pace.flops, (context + length) // 2)
    logit = 2 * spec.hidden_size / pace.flops / _OF_PEAK + 6e-9 * pace.slowness / host.threads()
    head = (evaluation.tokens + context) * spec.vocab_size * logit
    return (1 + len(plan.switchable)) * 2 * (4 * pace.slowness + 1.1 * layers + head)


def _compile(plan: Plan, binary: Binary) -> float:
    blocks = [plan.sizes[block] for block in binary.split.blocks]
    per_weight = 7e-8 if plan.config.quantizer.weights.block_size else 4e-8
    per_graph = sum(block.ops * 0.0055 + block.compile_cost * per_weight for block in blocks)
    return 1 + len(binary.variants) * per_graph


def ways_to_shorten(plan: Plan, seconds: Mapping[str, float]) -> Iterator[str]:
    """For a run of an hour or more, the settings behind its longest stages."""
    config, total = plan.config, sum(seconds.values())
    gptq = config.quantizer.rounding == "gptq"
    ways = {
        "calibrate": f"calibration.tokens: {config.calibration.tokens // 2}, or --device cuda"
        + ("; quantizer.preset: w8a16 needs no GPTQ" if gptq else ""),
        "evaluate": f"evaluation.tokens: {config.evaluation.tokens // 4}, or --device cuda",
        "compile": "fewer chips and context lengths, or more --jobs and --max-memory",
        "verify": "target.verify: false, once this recipe has passed",
    }
    for stage in sorted(ways.keys() & seconds, key=seconds.__getitem__, reverse=True):
        if total >= _HOUR and seconds[stage] > total / 10:
            yield f"{stage}: {ways[stage]}"
