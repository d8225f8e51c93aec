"""Lists the endpoints of a model that generates text."""

from collections.abc import Callable
from typing import Any

from qexport.commands.server.app import MAX_BODY_BYTES, Endpoint, Handler
from qexport.commands.server.chat_completions import complete_chat
from qexport.commands.server.chat_request import ChatRequest
from qexport.commands.server.replies import Exchange
from qexport.commands.server.requests import CompletionRequest
from qexport.commands.server.text_completions import complete_text
from qexport.runtime.interface import Runtime

_WITH_PICTURES_BYTES = 48 << 20


def completion_endpoints(runtime: Runtime, model: str, gives_logprobs: bool) -> list[Endpoint]:
    def handler(complete: Callable[[Any, Exchange], None]) -> Handler:
        return lambda request, send, check: complete(
            request, Exchange(runtime, model, gives_logprobs, send, check)
        )

    most_bytes = _WITH_PICTURES_BYTES if runtime.image_processor.tiling else MAX_BODY_BYTES
    return [
        Endpoint("/v1/completions", CompletionRequest, handler(complete_text), most_bytes),
        Endpoint("/v1/chat/completions", ChatRequest, handler(complete_chat), most_bytes),
    ]
