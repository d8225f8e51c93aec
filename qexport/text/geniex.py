"""Writes the chat template that GenieX reads, so that GenieX sends the prompts that were scored.

GenieX knows nothing of the config's `chat` section. It adds a system prompt of its own to a chat
that has none, and it sets `enable_thinking`. So its copy of the template starts with statements
that put the config's system prompt, tools and options in the place of those.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from qexport.text.chat import Chat, ChatFormat
from qexport.text.minja import adapted, literal, unsupported
from qexport.text.template import NO_TEMPLATE, Refused, render

DEFAULT_SYSTEM_PROMPT = "You are a helpful AI assistant."
_QUESTION = "What is the time?"


@dataclass(frozen=True)
class GeniexTemplate:
    text: str | None
    obstacle: str | None = None  # why GenieX cannot write this model's prompts


def geniex_template(chat_format: ChatFormat, options: Mapping[str, Any]) -> GeniexTemplate:
    """Adapt the model's template. `options` is the config's `chat.template_options`."""
    if not (original := chat_format.template):
        return GeniexTemplate(None, NO_TEMPLATE)
    body = "".join(_preamble_statements(chat_format)) + adapted(original)
    scored = chat_format.prompt(Chat.asking(_QUESTION))
    # Some templates think only if `enable_thinking` is set, and we score them without it.
    candidates = [
        "".join(_assignments(variables, original)) + body
        for variables in (options, {"enable_thinking": False, **options})
    ]
    right = next((text for text in candidates if _first_prompt(chat_format, text) == scored), None)
    if right is None:
        obstacle = "it would write other prompts with this chat template than those that are scored"
        return GeniexTemplate(candidates[0], obstacle)
    if missing := unsupported(original):
        listed = ", ".join(f"`{name}`" for name in missing)
        return GeniexTemplate(right, f"its template engine lacks the chat template's {listed}")
    return GeniexTemplate(right)


def picture_prompt_obstacle(chat_format: ChatFormat, tokens: Mapping[str, int]) -> str | None:
    """Say why a driver for pictures cannot write this model's prompts.

    It reads no template. It writes plain ChatML, and has the ids of `tokens` in its code.
    """
    if any(chat_format.tokenizer.token_id(text) != token for text, token in tokens.items()):
        return (
            f"its driver for pictures has Qwen's ids for {', '.join(tokens)}, and this has others"
        )
    turns = {"system": DEFAULT_SYSTEM_PROMPT, "user": _QUESTION}
    chat = Chat([{"role": role, "content": text} for role, text in turns.items()])
    chatml = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns.items())
    if not chat_format.template or chat_format.prompt(chat) != f"{chatml}<|im_start|>assistant\n":
        return "its driver for pictures writes plain ChatML, and this chat template does not"
    return None


def _assignments(variables: Mapping[str, Any], template: str) -> Iterator[str]:
    for name, value in variables.items():
        if name.isidentifier() and name in template:
            yield f"{{% set {name} = {literal(value)} %}}"


def _preamble_statements(chat_format: ChatFormat) -> Iterator[str]:
    """Yield the statements that swap GenieX's system prompt for the config's, and add its tools."""
    preamble = chat_format.with_preamble(Chat([]))
    if chat_format.system_turn() is None:
        # For a template with no system turn, minja puts the system prompt before the user's text.
        added = DEFAULT_SYSTEM_PROMPT + "\n"
        first = f'{{"role": "user", "content": messages[0].content[{len(added)}:] }}'
        is_added = (
            f"messages[0].content is string and messages[0].content.startswith({literal(added)})"
        )
        yield f"{{% if {is_added} %}}{{% set messages = [{first}] + messages[1:] %}}{{% endif %}}"
        return
    # Only a conversation's first turn has a system prompt, and only that turn lists the tools.
    yield '{% if messages[0].role == "system" %}'
    if preamble.tools:
        yield f"{{% if not tools %}}{{% set tools = {literal(preamble.tools)} %}}{{% endif %}}"
    yield f"{{% if messages[0].content == {literal(DEFAULT_SYSTEM_PROMPT)} %}}"
    yield f"{{% set messages = {literal(preamble.messages)} + messages[1:] %}}"
    yield "{% endif %}{% endif %}"


def _first_prompt(chat_format: ChatFormat, template: str) -> str | None:
    """Render a first turn from the messages and variables that GenieX gives a template."""
    messages = [
        {"role": "system", "content": DEFAULT_SYSTEM_PROMPT},
        {"role": "user", "content": _QUESTION},
    ]
    if chat_format.system_turn() is None:
        messages = [{"role": "user", "content": f"{DEFAULT_SYSTEM_PROMPT}\n{_QUESTION}"}]
    pretrained = chat_format.tokenizer.pretrained
    try:
        return render(
            pretrained, template, messages, add_generation_prompt=True, enable_thinking=True
        )
    except Refused:
        return None
