"""Estimates how long each stage of a cold run takes on the CPU, to within a factor of 2."""

from collections.abc import Iterator, Mapping, Sequence

from qexport import host
from qexport.config.presets import EFFORTS
from qexport.data.prepared import Question
from qexport.model.network import DECODER
from qexport.plan.estimates import compile_seconds, verify_seconds
from qexport.plan.planner import Plan

_FLOPS_A_CORE = 4.5e10  # of a whole forward pass, with its norms, softmaxes and observers
_START_S = 5  # for a child to import torch
_READ_S, _ROUND_GPTQ_S = 2e-8, 3e-7  # for one weight
_GPTQ_PASSES = 1.5  # over each window, and as many again over a paired one
_SCAN_TOKENS = 1536
_ANSWER_TOKEN_COST = 3  # against a prompt's, since it is computed in a separate step
_UNUSUAL_LAYERS = 1  # that verification runs on the emulator, besides one of each kind
_SPECULATION_TOKENS = 600  # a forward pass over so many takes as long as one prompt's training
_HOUR = 3600


def stage_seconds(
    plan: Plan, jobs: int, memory: int, task: Sequence[Question] = ()
) -> dict[str, float]:
    """Estimate each stage's seconds.

    Stages that overlap each count in full, as they do in the report.
    """
    config, threads = plan.config, host.threads()
    weights = sum(size.parameters for size in plan.sizes.values())
    decoder = sum(plan.sizes[block].parameters for block in plan.spec.layers)
    active = sum(kind.active_parameters for kind in plan.spec.layer_kinds)
    head = plan.sizes[plan.spec.blocks[-1]].parameters
    per_token = 2 * (1 + len(plan.switchable)) / (_FLOPS_A_CORE * threads)

    calibrate = _READ_S * weights + per_token * active * config.calibration.tokens
    if config.quantizer.rounding == "gptq":
        paired_share = 1 / EFFORTS[config.quantizer.effort].paired_every
        calibrate = _GPTQ_PASSES * (1 + paired_share) * calibrate + _ROUND_GPTQ_S * decoder
    calibrate += per_token * active * _SCAN_TOKENS
    scored = _evaluated_tokens(plan, task)
    trained = _SPECULATION_TOKENS * config.target.speculation_prompts
    seconds = {
        "load": 2 * _START_S,
        "export": _START_S,
        "calibrate": calibrate,
        "convert": _READ_S * weights,
        "evaluate": scored and 2 * (_START_S + per_token * (active + head) * scored),
        "speculate": config.target.speculation * (_START_S + per_token * (active + head) * trained),
        "lower": 2 + _READ_S * weights / 4,
    }
    for name, encoder in plan.encoders.items():
        inputs = encoder.calibration_inputs + 2 * bool(scored) * encoder.evaluation_inputs
        seconds[name] = 3 * _START_S + per_token * encoder.products * inputs
    if plan.backend.RUNS_HERE:
        binaries = [binary for target in plan.targets for binary in target.decoder_binaries]
        fitting = memory // max(binary.compile_memory for binary in binaries)
        at_once = max(min(jobs, len(binaries), fitting), 1)
        verifies = bool(config.target.verify)
        seconds |= {
            "compile": 0,
            "verify": verifies * (_START_S + _prefill_seconds(plan) / at_once),
        }
        for binary in (binary for target in plan.targets for binary in target.binaries):
            share = 1 / at_once if binary.split.network == DECODER else 1
            stage, verifying = binary.split.stage, binary.verify_seconds * verifies
            seconds[stage("compile")] += share * binary.compile_seconds
            seconds[stage("verify")] += share * verifying
    return {stage: round(took, 1) for stage, took in seconds.items() if took}


def _prefill_seconds(plan: Plan) -> float:
    """Estimate the checks that stand for the prefill graphs which are not run whole."""
    spec, layers = plan.spec, [plan.sizes[block] for block in plan.spec.layers]
    alone = layers[: len(set(spec.layer_kinds)) + _UNUSUAL_LAYERS]
    seconds = 0.0
    for binary in (target.binaries[0] for target in plan.targets):
        for variant in set(binary.variants) - set(binary.emulated):
            seconds += compile_seconds(alone, 1) + verify_seconds(spec, alone, [variant])
            seconds += _READ_S * sum(size.parameters for size in plan.sizes.values())
    return seconds


def _evaluated_tokens(plan: Plan, task: Sequence[Question]) -> float:
    evaluation = plan.config.evaluation
    held_out = evaluation.tokens and evaluation.tokens + plan.config.target.context_lengths[-1]
    answer = _ANSWER_TOKEN_COST * evaluation.answer_tokens
    return held_out + sum(len(question.ids) + answer for question in task)


def ways_to_shorten(plan: Plan, seconds: Mapping[str, float]) -> Iterator[str]:
    """Name the settings behind the longest stages, if the run takes an hour or more."""
    config, total = plan.config, sum(seconds.values())
    gptq = config.quantizer.rounding == "gptq"
    ways = {
        "calibrate": f"calibration.tokens: {config.calibration.tokens // 2}, or --device cuda"
        + ("; quantizer.preset: w8a16 needs no GPTQ" if gptq else ""),
        "evaluate": f"evaluation.tokens: {config.evaluation.tokens // 4}, or --device cuda",
        "speculate": "fewer target.speculation_prompts, or --device cuda",
        "compile": "fewer chips and context lengths, or more --jobs and --max-memory",
        "verify": "target.verify: false, once this recipe has passed",
    }
    for stage in sorted(ways.keys() & seconds, key=seconds.__getitem__, reverse=True):
        if total >= _HOUR and seconds[stage] > total / 10:
            yield f"{stage}: {ways[stage]}"
