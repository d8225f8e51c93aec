"""Times a whole model's steps on the cycle simulator, for `profile --simulate`."""

from dataclasses import dataclass

from qexport.commands.embedder.ungated import ungated_embedder
from qexport.commands.model_source import ModelSource
from qexport.commands.ungated import Ungated, ungated
from qexport.execution.session import Options, Session
from qexport.genie.interface import Variant
from qexport.plan import estimates
from qexport.plan.encoders import Encoder
from qexport.plan.speed import prompt_ms
from qexport.qnn.socs import Soc, simulated_as
from qexport.stages.cycles import CyclesTask, SplitStep
from qexport.stages.lower import Lowered


@dataclass(frozen=True)
class SimulatedSpeed:
    soc: str
    simulated_soc: str  # the same chip, or the one that was simulated in its place
    phase: str  # prefill, decode, an image encoder's tile, or an embedder's text
    context_length: int
    tokens: int  # per step
    step_ms: float
    tokens_per_s: float
    ddr_bytes: int
    # For a prompt of one step, and one that fills the context; None for graphs that read no prompt.
    first_token_ms: float | None
    first_token_full_context_ms: float | None
    splits: list[SplitStep]
    # For the sample prompt, and for what is left of it once the saved start is restored.
    first_token_sample_ms: float | None = None
    first_token_restored_ms: float | None = None


def on_simulator(model_source: ModelSource, options: Options) -> list[SimulatedSpeed]:
    if model_source.embeds():
        with ungated_embedder(model_source, options, "lower", backend="local") as opened:
            opened.quantize()
            graph = opened.session, opened.plan.encoder, opened.pipeline.lowered.result()
            return [_encoder_speed(*graph, target.soc) for target in opened.pipeline.targets]
    with ungated(model_source, options, "lower", backend="local") as run:
        run.quantize()
        lowered = run.pipeline.lowered.result()
        decoder = [lowered[split] for split in run.plan.splits]
        speeds = []
        for target in run.targets:
            speeds += _speeds(run, decoder, target.soc)
            for encoder in run.plan.encoders.values():
                speeds += [_encoder_speed(run.session, encoder, lowered[encoder.split], target.soc)]
        return speeds


def _encoder_speed(
    session: Session, encoder: Encoder, lowered: Lowered, soc: Soc
) -> SimulatedSpeed:
    chip, variant = simulated_as(soc), encoder.variant
    graph = variant.graph_name(encoder.split)
    task = CyclesTask(lowered=lowered, graph=graph, chip=chip, memory=encoder.compile_memory)
    step = session.ensure(task)
    rate = round(1e3 * variant.tokens / step.step_ms, 1)
    figures = variant.tokens, step.step_ms, rate, step.ddr_bytes
    return SimulatedSpeed(soc.id, chip.id, variant.role.value, 0, *figures, None, None, [step])


def _speeds(run: Ungated, lowered: list[Lowered], soc: Soc) -> list[SimulatedSpeed]:
    plan, chip = run.final_plan(), simulated_as(soc)
    speculation = run.session.report.speculation
    accepted = speculation.tokens_per_step if speculation and plan.tree else 1

    def task(part: Lowered, variant: Variant) -> CyclesTask:
        sizes = [plan.sizes[block] for block in part.split.blocks]
        memory = estimates.compile_memory(plan.spec, sizes, [variant])
        return CyclesTask(
            lowered=part, graph=variant.graph_name(part.split), chip=chip, memory=memory
        )

    started = {v: [run.session.start(task(part, v)) for part in lowered] for v in plan.variants}
    run.session.show_progress(f"simulate {soc.id}", [p for each in started.values() for p in each])
    steps = {variant: [one.result() for one in pending] for variant, pending in started.items()}
    took = {
        variant: round(sum(s.step_ms for s in split_steps), 3)
        for variant, split_steps in steps.items()
    }
    length, texts = plan.config.target.prefill_length, run.loaded.texts
    reading = {variant.context: ms for variant, ms in took.items() if variant.tokens == length}

    def first_token_ms(start: int, stop: int) -> float:
        return round(prompt_ms(reading, length, start, stop), 3)

    speeds, sample = [], len(texts.sample_ids)
    for variant, splits in steps.items():
        step_ms, reads_prompt = took[variant], variant.tokens == length
        is_last = reads_prompt and variant.context == max(reading)
        speeds.append(
            SimulatedSpeed(
                soc=soc.id,
                simulated_soc=chip.id,
                phase=variant.role.value,
                context_length=variant.context,
                tokens=variant.tokens,
                step_ms=step_ms,
                tokens_per_s=round(
                    1e3 * (variant.tokens if reads_prompt else accepted) / step_ms, 1
                ),
                ddr_bytes=sum(split.ddr_bytes for split in splits),
                first_token_ms=step_ms if reads_prompt else None,
                first_token_full_context_ms=first_token_ms(0, variant.context)
                if reads_prompt
                else None,
                splits=splits,
                first_token_sample_ms=first_token_ms(0, sample) if is_last else None,
                first_token_restored_ms=first_token_ms(texts.fixed_tokens, sample)
                if is_last and not plan.spec.has_state
                else None,
            )
        )
    return speeds
