"""Running the compiled model: through Genie on this host, or timed on a device by AI Hub."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from qexport.config.schema import Config
from qexport.errors import InputError
from qexport.execution.session import Options, Session, open_session
from qexport.model.text_files import TextFiles
from qexport.plan.planner import Plan
from qexport.qnn.socs import GENIE_ARCH
from qexport.steps import binaries, inputs, model, package
from qexport.steps.targets import Targets


@dataclass(frozen=True)
class Speed:
    soc: str
    device: str | None
    phase: str  # prefill or decode
    context_length: int
    step_ms: float
    tokens_per_s: float


def _compile(
    session: Session, plan: Plan, targets: Targets
) -> tuple[inputs.Inputs, binaries.Compiled]:
    """The pipeline without its gates: one may well want to see what a bad model says."""
    loaded = inputs.load(session, plan)
    quantized = model.quantize(session, plan, loaded, targets)
    assert quantized is not None
    lowered = binaries.lower(session, plan, quantized)
    compiled = binaries.compile_and_verify(session, plan, loaded, quantized, lowered, targets)
    targets.raise_failures()
    return loaded, compiled


def _with_target(config: Config, **changes: object) -> Config:
    target = config.target.model_copy(update=changes | {"verify": False})
    return config.model_copy(update={"target": target})


def generate(config: Config, options: Options, prompt: str, max_tokens: int) -> None:
    """The answer goes to the options' listener, piece by piece."""
    chips = config.target.soc
    first = chips[0] if isinstance(chips, list) else chips
    config = _with_target(config, soc=first, weight_sharing=False, backend="local")
    with open_session(config, replace(options, until="compile")) as session:
        plan, targets = inputs.plan(session, config)
        (target,) = targets
        if target.soc.htp_arch < GENIE_ARCH:
            raise InputError(
                f"Genie does not support {target.soc.id}. Use --set target.soc=SM8750."
            )
        loaded, compiled = _compile(session, plan, targets)
        files = package.runtime_files(plan, loaded, target, compiled[target.soc.id])
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                if isinstance(content, bytes):
                    Path(folder, name).write_bytes(content)
                else:
                    Path(folder, name).symlink_to(content.file)
            context = config.target.context_lengths[-1]
            text = TextFiles(loaded.files.folder, loaded.files.adapter)
            arguments = (Path(folder), text, plan.spec, prompt, max_tokens, context)
            session.submit("generate", "generate:answer", *arguments, native=True).result()


def profile(config: Config, options: Options) -> list[Speed]:
    """A step's time is the sum over its splits, without the runtime's own work between them."""
    config = _with_target(config, backend="aihub")
    speeds = []
    with open_session(config, replace(options, until="compile")) as session:
        plan, targets = inputs.plan(session, config)
        _, compiled = _compile(session, plan, targets)
        for target in targets:
            jobs = [
                session.submit("compile", "remote:profile", task, config.target.aihub_timeout_s)
                for task in compiled[target.soc.id].values()
            ]
            seconds = {graph: took for job in jobs for graph, took in job.result().items()}
            for variant in plan.variants:
                step = sum(seconds[variant.graph_name(split)] for split in plan.splits)
                phase = "decode" if variant.tokens == 1 else "prefill"
                chip = (target.soc.id, target.soc.aihub_device)
                speeds.append(
                    Speed(*chip, phase, variant.context, step * 1e3, variant.tokens / step)
                )
    return speeds
