"""The model's tokenizer and chat template."""

from datetime import date
from pathlib import Path
from typing import Any

from qexport.data.records import Chat, Document
from qexport.errors import InputError
from qexport.files import read_json_object
from qexport.model.layout import refuse_lfs_pointer
from qexport.model.source import ModelFiles

# Some templates print today's date, which would change the calibration from one day to the next.
_DAY = date(2025, 1, 15)


class Tokenizer:
    def __init__(self, files: ModelFiles, vocab_size: int) -> None:
        from transformers import AutoTokenizer

        self._folder, self._vocab_size = files.folder, vocab_size
        for file in files.tokenizer:
            refuse_lfs_pointer(file)
        try:
            if not {"tokenizer.json", "tokenizer.model", "vocab.json"} & {
                file.name for file in files.tokenizer
            }:
                raise ValueError("it has no tokenizer.json, tokenizer.model or vocab.json")
            self._inner: Any = AutoTokenizer.from_pretrained(
                files.folder, trust_remote_code=False, local_files_only=True
            )
            self._backend = self._inner.backend_tokenizer
        except Exception as error:  # transformers raises many unrelated kinds
            raise InputError(
                f"model.id: the tokenizer in {files.folder} cannot be loaded: {str(error)[:300]}. "
                "Save the base model's there with tokenizer.save_pretrained."
            ) from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self.has_template = bool(self._inner.chat_template)
        bos = self._inner.bos_token_id
        # What the tokenizer puts before every text.
        self.opening: list[int] = [bos] if self._inner.encode("a")[0] == bos else []

    def save(self, file: Path) -> None:
        """As tokenizer.json, the only form that Genie reads."""
        file.write_text(self._backend.to_str(), encoding="utf-8")

    def encode(self, document: Document) -> list[int]:
        """Text is encoded bare; a chat as its template has it."""
        text = document if isinstance(document, str) else self._render(document, False)
        ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        if max(ids, default=0) >= self._vocab_size:
            raise InputError(
                f"model.id: the tokenizer gives token {max(ids)}, but the model has only "
                f"{self._vocab_size:,}. Use the tokenizer that was saved with these weights."
            )
        return ids

    def prompt(self, question: Document) -> str:
        """What the model is given in order to answer, opening tokens included."""
        chat = [{"role": "user", "content": question}] if isinstance(question, str) else question
        while len(chat) > 1 and chat[-1]["role"] == "assistant":
            chat = chat[:-1]
        opening = self._inner.bos_token if self.opening and not self.has_template else ""
        return f"{opening}{self._render(chat, True)}"

    def _render(self, chat: Chat, ask: bool) -> str:
        if not self.has_template:
            return "\n\n".join(turn["content"] for turn in chat)
        try:
            return str(
                self._inner.apply_chat_template(
                    chat, tokenize=False, add_generation_prompt=ask, strftime_now=_DAY.strftime
                )
            )
        except Exception as error:  # a template can raise anything
            raise InputError(
                f"The model's chat template refuses a chat with the roles "
                f"{[turn['role'] for turn in chat]}: {error}. Correct the chat or the template."
            ) from None

    def stop_tokens(self) -> list[int]:
        """Every id that ends an answer, wherever the checkpoint lists it."""
        found: list[object] = []
        for name in ("generation_config.json", "config.json"):
            if (self._folder / name).exists():
                listed = read_json_object(self._folder / name).get("eos_token_id")
                found += listed if isinstance(listed, list) else [listed]
        found.append(self._inner.eos_token_id)
        return list(dict.fromkeys(t for t in found if isinstance(t, int) and t < self._vocab_size))
