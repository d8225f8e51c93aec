"""Holds what the replies of both endpoints share."""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from qexport.commands.server.generation import Generated
from qexport.commands.server.requests import ApiError, Request
from qexport.runtime.interface import Runtime

Json = dict[str, Any]


@dataclass(frozen=True)
class Exchange:
    """Connects one request to the model and to its client."""

    runtime: Runtime
    model: str  # its name
    gives_logprobs: bool
    send: Callable[[Json], None]  # the whole reply, or a chunk of a stream
    check: Callable[[], None]  # raises if the client has gone
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    def reply(self, kind: str, choices: list[Json], **more: object) -> None:
        prefix = "chatcmpl" if kind.startswith("chat") else "cmpl"
        head = {"id": f"{prefix}-{self.id}", "object": kind, "created": self.created}
        self.send(head | {"model": self.model, "choices": choices} | more)

    def finish(self, request: Request, kind: str, choices: list[Json], usage: Json) -> None:
        if not request.stream:
            self.reply(kind, choices, usage=usage)
        elif request.stream_options.include_usage:
            self.reply(kind, [], usage=usage)

    def require_logprobs(self) -> None:
        if not self.gives_logprobs:
            raise ApiError("Genie gives no logprobs. Serve without --compiled.", "logprobs")


def usage(prompt_tokens: int, made: Sequence[Generated]) -> Json:
    tokens = sum(choice.tokens for choice in made)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": tokens,
        "total_tokens": prompt_tokens + tokens,
    }
