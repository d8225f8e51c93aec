"""Finds the parts of a chat that its template leaves out without an error.

Searching the rendered text for a part does not tell: templates trim and escape text, and a short
part may occur elsewhere. So each part gets a unique marker, and the chat is rendered with those.
"""

from collections.abc import Mapping
from typing import Any

from qexport.text.chat import Chat, ChatFormat, Message

NAMES, TEXT_BESIDE_CALLS = "speakers' names", "text beside tool_calls"


def omitted_parts(chat_format: ChatFormat, chat: Chat, ask: bool = True) -> set[str]:
    """Name the kinds of content that the model would never see.

    The reasoning of earlier answers is not among them, since templates drop that on purpose.
    """
    kinds: dict[str, str] = {}  # by marker

    def marker(kind: str) -> str:
        kinds[text := f"Qzqx{len(kinds)}z"] = kind
        return text

    def marked_function(item: Mapping[str, Any], kind: str) -> dict[str, Any]:
        """Mark a tool or a call, which may be inside OpenAI's wrapping."""
        if isinstance(item.get("function"), Mapping):
            return {**item, "function": marked_function(item["function"], kind)}
        marked = dict(item)
        for key in ("name", "description"):
            if item.get(key):
                marked[key] = f"{item[key]}{marker(kind)}"
        if item.get("arguments") and isinstance(item["arguments"], Mapping):
            marked["arguments"] = {**item["arguments"], "marker": marker(kind)}
        return marked

    def marked_turn(turn: Message) -> Message:
        marked, calls = dict(turn), turn.get("tool_calls")
        if turn["content"].strip():
            kind = TEXT_BESIDE_CALLS if calls else f"{turn['role']} turns"
            marked["content"] += marker(kind)
        if calls:
            marked["tool_calls"] = [marked_function(call, "tool_calls") for call in calls]
        if turn.get("name") and turn["role"] != "tool":  # there it only repeats the call's
            marked["name"] = f"{turn['name']}{marker(NAMES)}"
        return marked

    chat = chat_format.with_preamble(chat)
    tools = [marked_function(tool, "tools") for tool in chat.tools or ()]
    text = chat_format.render(Chat(list(map(marked_turn, chat.messages)), tools), ask)
    return {kind for mark, kind in kinds.items() if mark not in text}
