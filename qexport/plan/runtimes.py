"""Decides which of Qualcomm's runtimes a bundle is for.

GenieX loads much that it then runs wrongly, in silence. So a bundle that it cannot run gets no
section for it. What GenieX does was read from its source, since it has no x86 build.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from qexport.config.schema import GENIE, GENIEX, Config, Target
from qexport.genie.interface import sliding_slots
from qexport.model.spec import ModelSpec
from qexport.plan.speculation import geniex_obstacles
from qexport.qairt import (
    BREAKS_DELTA_RULE,
    FIXES_RESET,
    IN_QUALCOMMS_APPS,
    install_command,
    is_newer,
)
from qexport.qnn.socs import Soc

_ONE_SCALE = "it reads no table with a scale for each row, which quantizer.embedding.bits: 8 has"
_LONG_STEP = (
    "with target.speculation it needs steps of 32 tokens, which are often slower, so it is served "
    "only if target.runtime names it"
)
_OTHER_GRAPHS = "it needs other graphs than Genie for {}, which target.runtime: geniex builds"
_SLOWER_FOR_BOTH = (
    "target.runtime: for both runtimes, the sliding-window layers get full-length KV caches, so "
    "each token reads more memory. Name one runtime to keep them short."
)
_MOST_COUNTED = 65_535  # a graph counts a sliding layer's tokens in 16 bits
_FIX = "Use target.runtime: genie"
_LONGER_THAN_THE_WINDOW = "A context longer than the model's sliding window"


def _slides(target: Target, spec: ModelSpec) -> bool:
    return bool(sliding_slots(spec, target.prefill_length, target.context_lengths[-1]))


def scatters(target: Target, spec: ModelSpec) -> bool:
    """Tell whether the graphs have Genie's form of sliding-window caches."""
    return _slides(target, spec) and not target.names_geniex


def _only_one_runtime(target: Target, spec: ModelSpec) -> str | None:
    """Name what keeps Genie from running the graphs that GenieX needs."""
    if spec.vision:
        return "pictures"
    return "two head sizes" if _slides(target, spec) and len(spec.head_dims) > 1 else None


def is_for_geniex_alone(target: Target, spec: ModelSpec) -> bool:
    """Tell whether the graphs take inputs that Genie would fill wrongly."""
    differs = _slides(target, spec) or spec.vision
    return bool(differs) and target.runtime == [GENIEX]


def _obstacles(config: Config, spec: ModelSpec) -> Iterator[str]:
    """Say why GenieX would run this model wrongly."""
    target = config.target
    if config.model.adapters:
        yield "it never writes the inputs of switchable adapters"
    window, context = spec.sliding_window or 0, target.context_lengths[-1]
    if 0 < window < context and (
        target.prefill_length > window or context + window > _MOST_COUNTED
    ):
        yield (
            f"it needs a target.prefill_length within the sliding window of {window:,}, and a "
            f"context of at most {_MOST_COUNTED - window:,}"
        )
    if spec.has_state:
        yield "it carries no state of a convolution or a recurrence from step to step"
    # Its InternVL driver sends one squashed tile, between another model's tokens.
    if spec.vision and not spec.vision.family.has_geniex_driver:
        yield "it has no driver that shows this model a picture as its processor does"
    elif spec.vision and config.chat.tools:
        yield "its driver for this model writes no tools into a prompt"
    if spec.token_input_size and _has_narrow_table(config):
        yield _ONE_SCALE
    if config.chat.grammar:
        yield "it does not read the bundle's grammar"
    if target.prefill_length == 1:
        yield "it needs a prefill graph, and target.prefill_length is 1"
    yield from geniex_obstacles(config, spec)


def _has_narrow_table(config: Config) -> bool:
    table = config.quantizer.embedding
    return table.bits == 8 and "bits" in table.model_fields_set


def why_not_geniex(config: Config, spec: ModelSpec) -> list[str]:
    """Say why GenieX is not a default. An 8-bit table would lose its rows' scales to it."""
    target = config.target
    by_row = _has_narrow_table(config) and target.embedding == "table"
    if found := list(dict.fromkeys([*_obstacles(config, spec), *[_ONE_SCALE] * by_row])):
        return found
    if target.names_geniex:
        return []
    if spec.vision or _slides(target, spec):
        return [_OTHER_GRAPHS.format("pictures" if spec.vision else "a sliding window")]
    return [_LONG_STEP] * target.speculation


def chosen(config: Config, spec: ModelSpec) -> list[Any]:
    """List the runtimes that were asked for, or else all that the model allows."""
    if config.target.runtime is not None:
        return config.target.runtime
    return [GENIE] if why_not_geniex(config, spec) else [GENIE, GENIEX]


def model_faults(config: Config, spec: ModelSpec) -> Iterator[str]:
    target = config.target
    if not target.names_geniex:
        return
    if obstacles := "; ".join(_obstacles(config, spec)):
        yield f"target.runtime: GenieX cannot run this bundle rightly: {obstacles}. {_FIX}."
    elif GENIE in (target.runtime or ()) and (feature := _only_one_runtime(target, spec)):
        yield (
            f"target.runtime: for a model with {feature}, Genie and GenieX need different graphs. "
            "Name one, and export again to another output for the other. The quantized model is "
            "then reused."
        )
    if target.verify_in_genie and is_for_geniex_alone(target, spec):
        yield "target.verify_in_genie: Genie cannot run graphs that are for GenieX. Turn this off."


def warnings(target: Target, spec: ModelSpec) -> Iterator[str]:
    if _slides(target, spec) and len(target.runtime or ()) > 1:
        yield _SLOWER_FOR_BOTH


def template_faults(asked: Sequence[str] | None, obstacle: str | None) -> Iterator[str]:
    """Refuse a request for GenieX, if the chat template has an `obstacle` to it."""
    if obstacle and GENIEX in (asked or ()):
        yield (
            f"target.runtime: GenieX cannot run this bundle rightly: {obstacle}. {_FIX}, or give "
            "another template as chat.template."
        )


def chip_faults(asked: Sequence[str] | None, soc: Soc) -> Iterator[str]:
    if asked and not soc.has_genie:
        yield (
            f"target.runtime: neither Genie nor GenieX supports {soc.id} (HTP v{soc.htp_arch}). "
            "Remove that key, and run its binaries with your own QNN code."
        )


def version_faults(config: Config, spec: ModelSpec, compiler: str | None) -> Iterator[str]:
    """Refuse a compiler whose binaries would load in a Genie that runs them wrongly."""
    target = config.target
    if spec.has_float16_state and compiler and not is_newer(BREAKS_DELTA_RULE, compiler):
        yield (
            f"QAIRT {compiler} compiles some {spec.model_type} layers wrongly. Run "
            f"`{install_command(FIXES_RESET)}`; a newer runtime loads that compiler's binaries."
        )
    if is_for_geniex_alone(target, spec):
        return
    slides = scatters(target, spec)
    features = (
        ("2.50", spec.token_input_size, "A model with per-layer embeddings"),
        ("2.50", slides and not spec.token_input_size, _LONGER_THAN_THE_WINDOW),
        ("2.49", spec.has_state, "A model whose layers carry a state"),
        ("2.49", spec.vision, "An image encoder"),
        ("2.49", config.model.adapters, "model.adapters"),
        ("2.49", config.chat.grammar, "chat.grammar"),
        ("2.49", config.quantizer.embedding_by_row, "A table with quantizer.embedding.bits: 8"),
    )
    for needed, is_used, feature in features:
        if is_used and target.qairt and is_newer(needed, target.qairt):
            fix = "Upgrade the app's runtime and target.qairt"
        elif is_used and compiler and is_newer(needed, compiler):
            fix = f"Run `{install_command(target.qairt or IN_QUALCOMMS_APPS)}`"
        else:
            continue
        yield f"{feature} needs QAIRT {needed} or newer. {fix}, or do without it."
