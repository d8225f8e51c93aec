"""Answers OpenAI's embeddings API."""

import base64
import struct
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from qexport.commands.embedder.vectors import OpenEmbedder
from qexport.commands.server.app import Endpoint
from qexport.commands.server.replies import Json
from qexport.commands.server.requests import RequestObject
from qexport.text.embedder import Kind

_TEXTS_AT_ONCE = 64  # between two looks at whether the client has gone


class EmbeddingRequest(RequestObject):
    bookkeeping = ("user",)
    advice: ClassVar[Mapping[str, str]] = {"dimensions": "The device gives whole vectors."}

    model: str = ""
    input: Annotated[list[str], Field(min_length=1, max_length=2048)]
    encoding_format: Literal["float", "base64"] = "float"
    input_type: Kind = "text"  # as NVIDIA's servers name it

    @field_validator("input", mode="before")
    @classmethod
    def _as_texts(cls, given: Any) -> Any:
        if isinstance(given, list) and any(isinstance(item, int | list) for item in given):
            raise ValueError("give texts and not token ids, which are another tokenizer's")
        return [given] if isinstance(given, str) else given


def embedding_endpoints(embedder: OpenEmbedder, model: str) -> list[Endpoint]:
    def embed(
        request: EmbeddingRequest, send: Callable[[Json], None], check: Callable[[], None]
    ) -> None:
        def encoded(vector: list[float]) -> object:
            packed = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
            return packed if request.encoding_format == "base64" else vector

        texts = [embedder.reader.tokenize(text, request.input_type) for text in request.input]
        vectors = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            check()
            vectors += embedder.embed(texts[start : start + _TEXTS_AT_ONCE])
        data = [
            {"object": "embedding", "index": n, "embedding": encoded(vector)}
            | {"cut_tokens": text.cut_tokens}
            for n, (text, vector) in enumerate(zip(texts, vectors, strict=True))
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(len(t.ids) for t in texts))
        send({"object": "list", "data": data, "model": model, "usage": usage})

    return [Endpoint("/v1/embeddings", EmbeddingRequest, embed)]
