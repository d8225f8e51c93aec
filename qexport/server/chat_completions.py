"""Answers /v1/chat/completions, with the tool calls read from the template's own format."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

from qexport.data.messages import cleaned, to_message
from qexport.data.picture_fields import take_pictures
from qexport.data.pictures import with_pictures
from qexport.errors import InputError
from qexport.inference.speaker import Ask, Score, Speaker
from qexport.server.generation import (
    Generated,
    encode_prompt,
    fitting,
    generate,
    grammar_for,
    sampler_for,
)
from qexport.server.replies import Exchange, Json, usage
from qexport.server.requests import ApiError, ChatRequest
from qexport.text.chat import Chat, Message
from qexport.text.pictures import Shown, pictures_of
from qexport.text.thinking import after_thinking, opened_by
from qexport.text.tool_calls import Call
from qexport.text.tools import is_tool

_ROLES = ("system", "user", "assistant", "tool")
_CHUNK = "chat.completion.chunk"


def complete_chat(request: ChatRequest, exchange: Exchange) -> None:
    speaker = exchange.speaker
    if request.logprobs:
        exchange.require_logprobs()
    chat, shown = speaker.chat_format.with_preamble(_chat(request, speaker)), None
    if pictures_of(chat):
        shown = _shown(chat, speaker)
        prompt, ids = shown.text, fitting(speaker, shown.ids, "messages")
    else:
        prompt = speaker.chat_format.prompt(chat)
        ids = encode_prompt(speaker, prompt, "messages")
    if missing := chat.missing_from(prompt):
        raise ApiError(
            f"The model's chat template leaves out the request's {', '.join(sorted(missing))}, so "
            "the model would never see them. Leave them out, or set chat.template.",
            "tools" if "tools" in missing else "messages",
        )
    room = speaker.target.context_lengths[-1] - len(ids)
    length = min(request.max_completion_tokens or request.max_tokens or room, room)
    choices, made = [], []
    for index in range(request.n):
        settings = sampler_for(speaker, request, index), grammar_for(speaker, request)
        ask = Ask(prompt, ids, length, *settings, shown=shown, check=exchange.check)
        choice, generated = _choice(request, exchange, index, ask, chat.tools)
        choices.append(choice)
        made.append(generated)
    kind = _CHUNK if request.stream else "chat.completion"
    exchange.finish(request, kind, choices, usage(len(ids), made))


def _chat(request: ChatRequest, speaker: Speaker) -> Chat:
    tools = _tools(request, speaker)
    if not speaker.viewer.tiling:
        return Chat(_messages(request.messages), tools)
    try:
        record, pictures = take_pictures({"messages": request.messages}, folder=None)
        return with_pictures(Chat(_messages(record["messages"]), tools), pictures)
    except InputError as error:
        raise ApiError(str(error), "messages") from None


def _shown(chat: Chat, speaker: Speaker) -> Shown:
    assert speaker.viewer.tiling
    # Each picture takes one tile at least, and opening it takes time.
    fitting(speaker, [0] * len(pictures_of(chat)) * speaker.viewer.tiling.tokens, "messages")
    try:
        return speaker.viewer.show(chat)
    except InputError as error:
        raise ApiError(str(error), "messages") from None


def _messages(turns: Sequence[Message]) -> list[Message]:
    left_out: dict[str, Any] = {}
    try:
        messages = [to_message(turn, left_out) for turn in turns]
    except ValueError as error:
        raise ApiError(f"messages: {error}.", "messages") from None
    if parts := [name.partition(".")[2] for name in left_out if name.startswith("content.")]:
        raise ApiError(
            f"This model takes only text, and a message has {parts[0][:80]}.", "messages"
        )
    for turn in messages:
        turn["role"] = "system" if turn["role"] == "developer" else turn["role"]
        if turn["role"] not in _ROLES:
            raise ApiError(f"A message's role must be one of {', '.join(_ROLES)}.", "messages")
    return messages


def _tools(request: ChatRequest, speaker: Speaker) -> list[Json] | None:
    """Give the request's tools; None leaves the config's in place."""
    if request.tool_choice not in ("auto", "none"):
        raise ApiError(
            "The device cannot force a tool call, so tool_choice must be auto or none. To force a "
            "form of answer, use response_format.",
            "tool_choice",
            "unsupported_value",
        )
    if not all(map(is_tool, request.tools or ())):
        raise ApiError("Each tool needs a function with a name.", "tools")
    return [] if request.tool_choice == "none" else cleaned(request.tools)


def _choice(
    request: ChatRequest, exchange: Exchange, index: int, ask: Ask, tools: list[Json] | None
) -> tuple[Json, Generated]:
    speaker, call_format = exchange.speaker, exchange.speaker.chat_format.call_format
    text, shown, started = "", 0, False

    def chunk(delta: Json, scores: Sequence[Score] = (), finish_reason: str | None = None) -> None:
        nonlocal started
        if request.stream:
            delta, started = delta if started else {"role": "assistant"} | delta, True
            logprobs = _logprobs(speaker, request, scores)
            choice = {"index": index, "delta": delta, "logprobs": logprobs}
            exchange.reply(_CHUNK, [choice | {"finish_reason": finish_reason}])

    def on_text(new: str, scores: list[Score]) -> None:
        nonlocal text, shown
        text += new if text else new.removeprefix(speaker.chat_format.tokenizer.own_space)
        certain = call_format.certainly_words(text) if tools else len(text)
        if certain > shown or (scores and request.logprobs):
            chunk({"content": text[shown:certain]}, scores)
            shown = max(certain, shown)

    made = generate(speaker, ask, request.stop, on_text)
    spoken = after_thinking(opened_by(ask.prompt) + text) or ""
    calls = (call_format.read(spoken, tools) if tools else None) or []
    offered = {tool.get("function", tool)["name"] for tool in tools or ()}
    if not call_format.opener and not {call.name for call in calls} <= offered:
        calls = []  # with no marks around it, that is only JSON which has a name
    listed = list(map(_tool_call, calls if request.parallel_tool_calls else calls[:1]))
    content = text.removesuffix(spoken) + call_format.text_before(spoken) if calls else text
    if content[shown:] or not started:
        chunk({"content": content[shown:]})
    if listed:
        chunk({"tool_calls": [call | {"index": number} for number, call in enumerate(listed)]})
    finish_reason = "tool_calls" if calls else made.finish_reason
    chunk({}, (), finish_reason)
    message: Json = {"role": "assistant", "content": content}
    if calls:
        message |= {"content": content.strip() or None, "tool_calls": listed}
    logprobs = _logprobs(speaker, request, made.scores)
    choice = {"index": index, "message": message, "logprobs": logprobs}
    return choice | {"finish_reason": finish_reason}, made


def _tool_call(call: Call) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    # Mistral's templates take back only an id of nine letters and digits.
    return {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}


def _logprobs(speaker: Speaker, request: ChatRequest, scores: Sequence[Score]) -> Json | None:
    def entry(token: int, logprob: float) -> Json:
        text = speaker.chat_format.tokenizer.piece(token)
        spelled = None if "\ufffd" in text else list(text.encode())  # or it is part of a character
        return {"token": text, "logprob": logprob, "bytes": spelled}

    if not request.logprobs:
        return None
    content = [
        entry(own.token, own.logprob)
        | {"top_logprobs": [entry(*best) for best in own.best[: request.top_logprobs]]}
        for own in scores
    ]
    return {"content": content}
