"""Refuses, before any long work, text on which a gate would compare nothing or the wrong thing."""

from collections.abc import Iterator, Mapping, Sequence

from qexport.config.schema import Config, Target
from qexport.data.prepared import Question, Texts

_LEAST_SHARE = 0.25  # of the evaluation's tokens that were asked for
_MOST_OVERLAP = 0.25  # with GPTQ, which fits the weights to the calibration text


def data_faults(config: Config, texts: Texts) -> Iterator[str]:
    evaluation, target = config.evaluation, config.target
    if (found := sum(map(len, texts.evaluation))) < _LEAST_SHARE * evaluation.tokens:
        yield (
            f"evaluation.data: too little text: it gives only {found:,} of the "
            f"{evaluation.tokens:,} tokens asked for, so its KL would say little. Give it more, or "
            "lower evaluation.tokens."
        )
    if config.quantizer.rounding == "gptq" and texts.overlap > _MOST_OVERLAP:
        yield (
            f"evaluation.data overlaps calibration.data ({texts.overlap:.0%} of it was calibrated "
            "on). GPTQ fits the weights to that text, so the KL would be too good. Evaluate on "
            "other text."
        )
    if (longest := max(map(len, texts.pictures), default=0)) > target.longest_prompt:
        yield (
            f"A prompt with a held-out picture has {longest:,} tokens, and {prompt_limit(target)}. "
            "Raise target.context_length, or lower model.max_tiles."
        )
    if texts.empty_prompt_tokens >= target.longest_prompt:
        given = [key for key in ("system_prompt", "tools") if getattr(config.chat, key)]
        cause = " with ".join(f"chat.{key}" for key in given) or "The chat template"
        yield (
            f"{cause} leaves no room for a question: an empty one has "
            f"{texts.empty_prompt_tokens:,} tokens, and {prompt_limit(target)}. Shorten it, or "
            "raise target.context_length."
        )
    elif config.chat.sample_prompt and len(texts.sample_ids) > target.longest_prompt:
        yield (
            f"chat.sample_prompt has {len(texts.sample_ids):,} tokens in the chat template, and "
            f"{prompt_limit(target)}. Shorten it."
        )
    elif texts.prompts:
        yield from (f"evaluation.prompts: {fault}" for fault in _task_faults(config, texts.prompts))


def prompt_limit(target: Target) -> str:
    return (
        f"a prompt can have at most {target.longest_prompt:,} on the device "
        "(target.context_length less target.prefill_length)"
    )


def _task_faults(config: Config, questions: Sequence[Question]) -> Iterator[str]:
    target, numbered = config.target, dict(enumerate(questions, 1))
    unscored = [n for n, question in numbered.items() if question.expected is None]
    if 0 < len(unscored) < len(questions):
        yield (
            f"{_some(unscored)} no expected answer, and the score would leave that out. Give "
            "every prompt one, or none."
        )
    if long := [n for n, q in numbered.items() if len(q.ids) > target.longest_prompt]:
        yield (
            f"{_some(long)} too many tokens: up to {max(len(q.ids) for q in questions):,} in the "
            f"chat template, and {prompt_limit(target)}. Shorten that, or raise the context."
        )


def unreachable_answers(config: Config, missed: Mapping[int, Question]) -> Iterator[str]:
    """Name the expected answers that are longer than an answer may be.

    `missed` has, by number, the prompts that the float model gets wrong. Only for those does a
    count of tokens tell: a model may spell a text in fewer than the tokenizer does.
    """
    if config.evaluation.match in ("regex", "number"):  # the answer may be far shorter than these
        return
    if config.evaluation.match == "tool_call":
        missed = {n: own for n, own in missed.items() if own.expected and own.expected.calls}
    context, allowed = config.target.context_lengths[-1], config.evaluation.answer_tokens
    if cut := [n for n, question in missed.items() if question.expected_tokens > allowed]:
        yield (
            f"evaluation.prompts: {_some(cut)} an expected answer longer than "
            f"evaluation.answer_tokens, {allowed}, so no model could give it. Set "
            f"evaluation.answer_tokens to {max(missed[n].expected_tokens for n in cut):,} or more."
        )
    if full := [n for n, q in missed.items() if len(q.ids) + q.expected_tokens > context]:
        yield (
            f"evaluation.prompts: {_some(full)} an expected answer that does not fit after it in "
            f"the context of {context:,} tokens. Shorten that, or raise target.context_length."
        )


def _some(numbers: Sequence[int]) -> str:
    others = f" and {len(numbers) - 1:,} more have" if len(numbers) > 1 else " has"
    return f"prompt {numbers[0]}{others}"
