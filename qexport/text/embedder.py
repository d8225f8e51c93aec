"""Tokenizes a text for an embedding model, as Genie will with the bundle's files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from qexport.errors import InputError

if TYPE_CHECKING:
    import tokenizers

    from qexport.text.tokenizer import Tokenizer

Kind = Literal["text", "query", "passage"]
_PROBES = ("The ferry left at 9:05, didn't it?", " Größe, NAÏVE\n\n日本語の文 🙂 ")


@dataclass(frozen=True)
class Tokenized:
    text: str  # with its prefix, as Genie is given it
    ids: list[int]
    cut_tokens: int  # how many did not fit


@dataclass(frozen=True)
class TextFormat:
    """Genie skips a tokenizer's post-processor, so the special tokens are texts around the text."""

    before: str
    after: str
    pad_token: int
    length: int  # the most tokens, those included
    prefixes: Mapping[str, str]  # by `Kind`


class TextReader:
    def __init__(self, tokenizer_json: str, text_format: TextFormat) -> None:
        self.tokenizer_json, self.format = tokenizer_json, text_format

    @cached_property
    def _tokenizer(self) -> "tokenizers.Tokenizer":
        import tokenizers

        return tokenizers.Tokenizer.from_str(self.tokenizer_json)

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def tokenize(self, text: str, kind: Kind = "text") -> Tokenized:
        """Add the prefix and the special tokens, and cut the end of a text that is too long."""
        if not text.strip() or "\0" in text:
            raise InputError("A text to embed is empty or has a NUL character. Leave that out.")
        text = self.format.prefixes[kind] + text.encode(errors="replace").decode()
        before, ids, after = map(self._ids, (self.format.before, text, self.format.after))
        room = self.format.length - len(before) - len(after)
        return Tokenized(text, [*before, *ids[:room], *after], max(len(ids) - room, 0))


def text_reader(
    tokenizer: "Tokenizer", lowercases: bool, length: int, prefixes: Mapping[str, str]
) -> TextReader:
    """Make the tokenizer that ships, which neither pads nor cuts, and check it."""
    pretrained, saved = tokenizer.pretrained, json.loads(tokenizer.to_json())
    if lowercases:
        steps = [{"type": "Lowercase"}, *filter(None, [saved["normalizer"]])]
        saved["normalizer"] = {"type": "Sequence", "normalizers": steps}
    whole = pretrained.backend_tokenizer.encode("a")
    places = [n for n, sequence in enumerate(whole.sequence_ids) if sequence is not None]
    around = "".join(whole.tokens[: places[0]]), "".join(whole.tokens[places[-1] + 1 :])
    text_format = TextFormat(*around, pretrained.pad_token_id or 0, length, prefixes)
    reader = TextReader(
        json.dumps(saved | {"post_processor": None}, ensure_ascii=False), text_format
    )
    for probe in _PROBES:
        found = reader.tokenize(probe)
        text = found.text.lower() if lowercases else found.text
        if found.ids != pretrained.encode(text, truncation=True, max_length=length) or (
            pretrained.truncation_side != "right" or len(whole.ids) > length
        ):
            raise InputError(
                "The model's tokenizer does not work in Genie, which puts the special tokens "
                "around a text and cuts a long text's end. Use the tokenizer that was saved with "
                "the model, with truncation_side: right, and a longer target.context_length."
            )
    if max(pretrained.get_vocab().values()) >= tokenizer.vocab_size:
        raise InputError(
            f"model.id: the tokenizer has more tokens than the model's {tokenizer.vocab_size:,}. "
            "Use the tokenizer that was saved with these weights."
        )
    return reader
