"""Reads `chat.tools`: the functions that the model may call, as OpenAI lists them."""

import json
from pathlib import Path
from typing import Any

from qexport.errors import InputError
from qexport.files import open_text

TOOLS_FILE = "tools.json"  # in a bundle


def read_tools(file: Path) -> list[dict[str, Any]]:
    try:
        with open_text(file) as stream:
            value = json.load(stream)
    except OSError as error:
        raise InputError(
            f"chat.tools: cannot read {file}: {error.strerror}. Give a JSON file."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"chat.tools: {file} is not valid JSON ({error}). Correct it.") from None
    tools = (
        value.get("tools", value.get("functions", [value])) if isinstance(value, dict) else value
    )
    if not (tools and isinstance(tools, list) and all(map(_is_tool, tools))):
        raise InputError(
            f"chat.tools: {file} is not a list of functions. Give each as "
            '{"type": "function", "function": {"name": ..., "parameters": ...}}.'
        )
    return tools


def _is_tool(tool: Any) -> bool:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)
