"""Chooses the shorter context length that a long one is compiled with.

A graph reads its whole KV cache for every token, so the runtime takes the shortest graph that holds
the conversation. Each length costs another compile and verification of the whole model, and memory
too: a head of 128,000 by 2,048 compiles in 4 GiB for two lengths, and not for three.
"""

from collections.abc import Sequence

from qexport.config.schema import Config, Target
from qexport.data.prepared import Question
from qexport.model.spec import ModelSpec
from qexport.plan.runtimes import scatters
from qexport.qairt import FIXES_RESET, OLDEST, is_newer

_LONGEST_ALONE = 1024

DROPPED = (
    "target.context_length gets no shorter graphs, since they would not fit the memory or "
    "target.splits. Short conversations then decode as slowly as long ones. Allow more of either, "
    "or give the lengths as a list."
)


def context_lengths_to_compile(target: Target, spec: ModelSpec) -> list[int]:
    """List the context lengths. An added one holds a few steps, and at most half the context."""
    context = target.context_length
    if isinstance(context, list) or context <= _LONGEST_ALONE or _may_fail_to_reset(target, spec):
        return target.context_lengths
    if target.speculation and target.names_geniex:
        return [context]  # that driver never moves to a longer graph
    point = max(512 if context < 4096 else 1024, 4 * target.prefill_length)
    return [point, context] if point <= context / 2 else [context]


def has_added_context(config: Config, planned: Sequence[int]) -> bool:
    return len(planned) > len(config.target.context_lengths)


def without_unused_context(
    config: Config, planned: Sequence[int], task: Sequence[Question]
) -> Config | None:
    """Give the config with its one length as a list, if no prompt fits the added length."""
    target = config.target
    room = target.longest_prompt - (planned[-1] - planned[0])
    if not (task and has_added_context(config, planned)) or any(len(q.ids) <= room for q in task):
        return None
    fitted = config.model_copy(deep=True)
    fitted.target.context_length = target.context_lengths
    return fitted


def needs_newer_runtime(target: Target, spec: ModelSpec) -> str | None:
    """Say so if the lengths that were asked for need a newer runtime than the app may have."""
    if len(target.context_lengths) == 1 or not _may_fail_to_reset(target, spec):
        return None
    return (
        f"target.context_length: with a sliding window, several lengths need QAIRT "
        f"{FIXES_RESET} in the app, since an earlier Genie can fail after a reset. "
        "Give one length, or upgrade the app and set "
        f'target.qairt: "{FIXES_RESET}".'
    )


def _may_fail_to_reset(target: Target, spec: ModelSpec) -> bool:
    return scatters(target, spec) and is_newer(FIXES_RESET, target.qairt or OLDEST)
