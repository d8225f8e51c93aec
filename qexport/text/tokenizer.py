"""The model's tokenizer, as transformers builds it from the checkpoint's files."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from qexport.checkpoint.tensors import refuse_lfs_pointer
from qexport.checkpoint.text_files import TEKKEN_FILE, VOCABULARY_FILES, TextFiles
from qexport.errors import InputError

# Text is encoded in pieces of this many characters, since the library needs hundreds of bytes for
# each. The margins at a piece's ends serve only as context for the tokens between them.
_PIECE, _MARGIN = 1 << 16, 1 << 10
_PROBE = "The ferry left at 9:05, didn't it?\n\n  Größe 日本語 1234567"


class Tokenizer:
    def __init__(self, files: TextFiles, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.pretrained: Any = _load(files.tokenizer())  # transformers' own object
        self._backend = self.pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        bos = self.pretrained.bos_token_id
        # What the tokenizer puts before every text.
        self.opening: list[int] = [bos] if self.pretrained.encode("a")[:1] == [bos] else []

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def encode(self, text: str) -> list[int]:
        """Encode text, with no opening token added."""
        return self.encode_with_offsets(text)[0]

    def encode_with_offsets(
        self, text: str, most: int = sys.maxsize
    ) -> tuple[list[int], list[int]]:
        """Give the ids, and where in the text each ends. It may stop once it has `most`."""
        ids: list[int] = []
        ends: list[int] = []
        done = 0
        while done < len(text) and len(ids) < most:
            first = max(done - _MARGIN, 0)
            encoding = self._backend.encode(text[first : first + _PIECE], add_special_tokens=False)
            spans = [(first + start, first + end) for start, end in encoding.offsets]
            is_last, limit = first + _PIECE >= len(text), first + _PIECE - _MARGIN
            stop = (
                len(text)
                if is_last
                else max((e for _, e in spans if done < e <= limit), default=limit)
            )
            for token, (_, end) in zip(encoding.ids, spans, strict=True):
                if (done < end or not done) and end <= stop:
                    ids.append(token)
                    ends.append(end)
            done = stop
        if (highest := max(ids, default=0)) >= self.vocab_size:
            fix = "Use the tokenizer that was saved with these weights."
            if added := self.added_tokens().get(highest):
                fix = (
                    f"{added!r} was added to the tokenizer, and the embedding was not resized or "
                    "not saved. Call resize_token_embeddings before training, and save a LoRA with "
                    "modules_to_save=['embed_tokens', 'lm_head']; or keep that token out of the "
                    "template and the text."
                )
            raise InputError(
                f"model.id: the tokenizer gives token {highest}, but the model has only "
                f"{self.vocab_size:,}. {fix}"
            )
        return ids, ends

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.pretrained.decode(list(ids), clean_up_tokenization_spaces=False))

    def piece(self, token: int) -> str:
        """Decode one token as it reads inside a text, with any space that it begins with."""
        before = self.encode("a")[-1:]
        return self.decode([*before, token]).removeprefix(self.decode(before))

    @cached_property
    def prefix_space(self) -> str:
        """Give the space that this tokenizer puts before a text's first word, if it puts one."""
        return " " * self.piece(self.encode("a")[0]).startswith(" ")

    def token_id(self, text: str) -> int | None:
        """Find the one token of the model that has this text, if there is one."""
        token: int | None = self._backend.token_to_id(text)
        return token if token is not None and token < self.vocab_size else None

    def is_like(self, other: "Tokenizer") -> bool:
        """Tell whether two tokenizers have the same tokens, however their files are formatted."""
        same_tokens = self._backend.get_vocab() == other._backend.get_vocab()
        same_split = self.pretrained.encode(_PROBE) == other.pretrained.encode(_PROBE)
        return bool(same_tokens and same_split)

    def settings(self) -> dict[str, Any]:
        """Make a tokenizer_config.json for `to_json`, with the special tokens that a template
        names.
        """
        named = {name: str(token) for name, token in self.pretrained.special_tokens_map.items()}
        tokens = {name: token for name, token in named.items() if name.endswith("_token")}
        return {"tokenizer_class": "PreTrainedTokenizerFast"} | tokens

    def added_tokens(self) -> dict[int, str]:
        return {n: token.content for n, token in self._backend.get_added_tokens_decoder().items()}


def _load(files: dict[str, Path]) -> Any:
    for file in files.values():
        refuse_lfs_pointer(file)
    if TEKKEN_FILE in files:
        raise InputError(
            f"The tokenizer in {files[TEKKEN_FILE].parent} is Mistral's own {TEKKEN_FILE}, and "
            "Genie needs a tokenizer.json. Copy that, tokenizer_config.json and any "
            "chat_template.jinja there from the base model's Hugging Face version."
        )
    try:
        if not files.keys() & VOCABULARY_FILES:
            raise ValueError(f"it has none of {', '.join(VOCABULARY_FILES)}")
        with tempfile.TemporaryDirectory() as folder, _without_torch():
            from transformers import AutoTokenizer

            for name, file in files.items():
                Path(folder, name).symlink_to(file.absolute())
            tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"{type(tokenizer).__name__} cannot be written as a tokenizer.json")
    except Exception as error:  # transformers raises many unrelated kinds
        raise InputError(
            f"The tokenizer in {next(iter(files.values())).parent} cannot be loaded: "
            f"{str(error)[:300]}. Save the model's there with tokenizer.save_pretrained."
        ) from None
    return tokenizer


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """Hide torch, which transformers imports if it can.

    That takes seconds, and text never needs it. Afterwards torch can be imported again,
    as `datasets` requires.
    """
    if "torch" in sys.modules:
        yield
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]
