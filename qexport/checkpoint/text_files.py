"""Selects a model's tokenizer, chat template and generation config.

A LoRA was trained with the files that were saved beside it. So each of the three comes from the
adapter's folder if it is there, and otherwise from the base model's.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qexport.checkpoint.tensors import refuse_lfs_pointer
from qexport.errors import InputError
from qexport.files import open_text, read_json_object

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TEKKEN_FILE = "tekken.json"  # Mistral's own vocabulary, which is only named in a refusal
_SETTINGS = "tokenizer_config.json"
_TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *("merges.txt", _SETTINGS, "special_tokens_map.json", "added_tokens.json"),
)
_JINJA, _JSON, _NAMED = "chat_template.jinja", "chat_template.json", "additional_chat_templates"
_GENERATION, _CONFIG = "generation_config.json", "config.json"
_PROCESSOR = "processor_config.json"
TEXT_FILE_PATTERNS = (
    *_TOKENIZER_FILES,
    *(_JINJA, _JSON, f"{_NAMED}/*.jinja", _PROCESSOR, _GENERATION),
)
# Files that are never read where another is present, and that other file.
SUPERSEDED_BY = {
    **dict.fromkeys(("tokenizer.model", "vocab.json", "merges.txt"), "tokenizer.json"),
    _JSON: _JINJA,
}


@dataclass(frozen=True)
class TextFiles:
    base: Path
    adapter: Path | None = None
    template: Path | None = None  # from the config; it wins over both

    @property
    def _folders(self) -> list[Path]:
        """List the folders to look in, starting with the one that wins."""
        return [self.adapter, self.base] if self.adapter else [self.base]

    def listing(self) -> dict[str, Path]:
        """List every file that may be read, under a name that does not depend on where it lies."""
        single = {"config": self.base / _CONFIG, "template": self.template}
        return {name: file for name, file in single.items() if file and file.is_file()} | {
            f"{number}/{file.relative_to(folder)}": file
            for number, folder in enumerate(self._folders)
            for pattern in TEXT_FILE_PATTERNS
            for file in sorted(folder.glob(pattern))
            if file.is_file()
        }

    def tokenizer(self) -> dict[str, Path]:
        """Give the tokenizer's files by name.

        Settings saved without a vocabulary apply to the base's.
        """
        found: dict[str, Path] = {}
        for folder in self._folders:
            in_folder = {
                name: folder / name for name in _TOKENIZER_FILES if (folder / name).is_file()
            }
            found = in_folder | found
            if in_folder.keys() & VOCABULARY_FILES:
                break
            if (folder / TEKKEN_FILE).is_file():
                return {TEKKEN_FILE: folder / TEKKEN_FILE}
        if _SETTINGS not in found and (self.base / _SETTINGS).is_file():
            found[_SETTINGS] = self.base / _SETTINGS
        if (self.base / _CONFIG).is_file():  # its model_type may choose the tokenizer's class
            found[_CONFIG] = self.base / _CONFIG
        return found

    def templates(self) -> dict[str, str]:
        """Give the templates by name, such as `default` and `tool_use`; a model may have none."""
        if self.template:
            return {"default": read_template(self.template)}
        return next(filter(None, map(_read_templates, self._folders)), {})

    def generation_config(self) -> dict[str, Any]:
        files = [folder / _GENERATION for folder in self._folders]
        return next((read_json_object(file) for file in files if file.is_file()), {})

    def eos_tokens(self) -> list[object]:
        """Collect the EOS tokens that the generation config and config.json list."""
        sources = [self.generation_config()]
        adapter_decides = self.adapter and (self.adapter / _GENERATION).is_file()
        if not adapter_decides and (self.base / _CONFIG).is_file():  # a bundle has none
            config = read_json_object(self.base / _CONFIG)
            sources += [config, config.get("text_config") or {}]
        listed = [source.get("eos_token_id") for source in sources]
        return [token for ids in listed for token in (ids if isinstance(ids, list) else [ids])]


def read_template(file: Path) -> str:
    refuse_lfs_pointer(file)
    try:
        with open_text(file) as stream:
            return stream.read()
    except UnicodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def _read_templates(folder: Path) -> dict[str, str]:
    """Read templates in transformers' order: Jinja files, the tokenizer's settings, a processor's
    files.
    """
    files = {file.stem: file for file in sorted(folder.glob(f"{_NAMED}/*.jinja"))}
    files |= {"default": folder / _JINJA} if (folder / _JINJA).is_file() else {}
    if found := {name: text for name, file in files.items() if (text := read_template(file))}:
        return found
    for file in (folder / _SETTINGS, folder / _JSON, folder / _PROCESSOR):
        if not (saved := file.is_file() and read_json_object(file).get("chat_template")):
            continue
        if isinstance(saved, str):
            return {"default": saved}
        try:
            named = saved if isinstance(saved, dict) else {t["name"]: t["template"] for t in saved}
        except (KeyError, TypeError):
            raise InputError(
                f"chat_template in {file} is neither a template nor a list of named ones. "
                "Save the tokenizer again with save_pretrained."
            ) from None
        return dict(named)
    return {}
