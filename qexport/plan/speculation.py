"""Decides whether a model can decode speculatively, and which trees of guesses it may use."""

from collections.abc import Iterator

from qexport.config.schema import Config, Target
from qexport.genie.config import touches
from qexport.genie.interface import sliding_slots
from qexport.genie.speculation import DIALOG_TYPE, GENIEX_TREE, TREES, Tree, reserved_slots
from qexport.model.spec import ModelSpec
from qexport.qairt import FIXES_RESET, is_newer
from qexport.qnn.backends import local

_UNTESTED = "it has not been tested with"


def candidate_trees(target: Target) -> list[Tree]:
    """List the trees whose steps are shorter than a prefill step. GenieX has one step length."""
    if not target.speculation:
        return []
    trees = (TREES[-1], GENIEX_TREE) if target.names_geniex else TREES
    return [tree for tree in trees if tree.step_length < target.prefill_length]


def forecast_levels(target: Target) -> int:
    """Count the forecast tokens to train: one for each level of the deepest tree."""
    return max((len(tree.branches) for tree in candidate_trees(target)), default=0)


def obstacles(config: Config, spec: ModelSpec) -> Iterator[str]:
    """Say why this export cannot decode speculatively."""
    target = config.target
    if sliding_slots(spec, target.prefill_length, target.context_lengths[-1]):
        yield (
            "Genie never frees a rejected guess from a sliding window's cache (a "
            f"target.context_length of at most {spec.sliding_window} may need no such cache)"
        )
    if spec.has_state:
        yield "a rejected guess cannot be taken out of a convolution's or a recurrence's state"
    untested = {
        "a vision encoder (model.vision: false leaves it out)": spec.vision,
        "per-layer embeddings": spec.token_input_size,
        "shared KV caches": spec.kv_source_layers,
        "model.adapters (model.adapter merges one)": config.model.adapters,
        "chat.grammar": config.chat.grammar,
        "target.genie.stop-sequence": target.stop_sequences,
        "target.genie.sampler": touches(target.genie, "sampler"),
    }
    yield from (f"{_UNTESTED} {name}" for name, is_used in untested.items() if is_used)
    if target.prefill_length <= (shortest := TREES[0].step_length):
        yield f"it needs a target.prefill_length of more than {shortest}"
    least = target.prefill_length + reserved_slots(target.prefill_length)
    if target.context_lengths[0] <= least:
        yield f"it needs every target.context_length to be more than {least}"
    if not local.runs_here():
        yield "its step is timed by Qualcomm's compiler, which runs on x86-64 Linux only"


def speculation_faults(config: Config, spec: ModelSpec, compiler: str | None) -> Iterator[str]:
    changes = config.target.genie
    if config.target.speculation and (found := "; ".join(obstacles(config, spec))):
        yield f"target.speculation cannot be used here: {found}. Turn it off."
    elif config.target.speculation and is_newer(FIXES_RESET, config.target.qairt or compiler or ""):
        yield (
            f"target.speculation needs QAIRT {FIXES_RESET} or newer in the app, since an earlier "
            "Genie gives wrong text after a reset. If the app has it, set "
            f'target.qairt: "{FIXES_RESET}".'
        )
    retypes = touches(changes, "type") and (
        config.target.speculation or changes["type"] == DIALOG_TYPE
    )
    if retypes or touches(changes, DIALOG_TYPE):
        yield (
            f"target.genie changes the dialog's type or its {DIALOG_TYPE} section. Those must "
            "agree with the compiled graphs, or Genie hangs. Remove that, and use "
            "target.speculation."
        )


def geniex_obstacles(config: Config, spec: ModelSpec) -> Iterator[str]:
    """Say why GenieX's speculative driver would run this model wrongly."""
    target, driver = config.target, "with target.speculation"
    if not target.speculation:
        return
    if any(rope.genie_scaling or set(rope.divisors) != {1.0} for rope in spec.ropes):
        yield f"{driver} it computes plain RoPE, and this model's is scaled"
    if config.chat.sampler != "greedy":
        yield f"{driver} it always takes the likeliest token, and chat.sampler is not greedy"
    if len(target.context_lengths) > 1:
        yield f"{driver} it stays in the shortest graph, and target.context_length lists several"
    if target.prefill_length <= GENIEX_TREE.step_length:
        yield f"{driver} it needs a target.prefill_length of more than {GENIEX_TREE.step_length}"
