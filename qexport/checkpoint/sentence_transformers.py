"""Reads the files in which sentence-transformers says how a model makes a text's vector."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel, TypeAdapter

from qexport.checkpoint.folder import CONFIG, SINGLE
from qexport.checkpoint.source import Repository, download, fetch_text
from qexport.errors import InputError
from qexport.files import open_text, read_json_object
from qexport.model.embedder import Dense, Pooling

MODULES_FILE = "modules.json"
_SETTINGS_FILE, _PROMPTS_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
_MODES = {"mean_tokens": "mean", "cls_token": "cls"}  # as earlier releases name them
_KNOWN = "qexport has a Transformer, then Pooling, any Dense layers and Normalize, in that order"
# Settings of the Transformer module for which no other value is supported.
_REQUIRED = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
_UNSUPPORTED = (
    *("query_length", "document_length", "query_expansion", "processing_kwargs"),
    *("model_args", "config_args", "tokenizer_args", "tokenizer_name_or_path"),
)


class _Module(BaseModel):
    path: str
    type: str

    @property
    def kind(self) -> str:
        """Name one of the library's classes without its module, which differs among releases."""
        is_its_own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_its_own else self.type


@dataclass(frozen=True)
class SentenceSettings:
    pooling: Pooling
    longest_text: int | None  # in tokens
    lowercases: bool
    prefixes: dict[str, str]  # for a query, a passage, and a text that is not said to be either
    files: tuple[Path, ...]  # that were read


def is_embedder(repository: Repository) -> bool:
    return PurePath(MODULES_FILE) in repository.listing()


def read_settings(repository: Repository, hidden_size: int) -> SentenceSettings:
    """Fetch and read all of an embedding model's small files."""
    fetch_text(repository)
    download(repository, [MODULES_FILE, _SETTINGS_FILE, _PROMPTS_FILE, f"[0-9]*/{CONFIG}"])
    folder, read = repository.folder, [repository.folder / MODULES_FILE]

    def section(name: str, is_optional: bool = False) -> dict[str, Any]:
        if is_optional and not (folder / name).exists():
            return {}
        read.append(folder / name)
        return read_json_object(folder / name)

    try:
        with open_text(read[0]) as stream:
            modules = TypeAdapter(list[_Module]).validate_json(stream.read())
        normalizes, dense = _check_order(modules)
        pooling = section(f"{modules[1].path}/{CONFIG}")
        layers = tuple(_dense(each.path, section(f"{each.path}/{CONFIG}")) for each in dense)
        sizes = [hidden_size, *(layer.outputs for layer in layers)]
        if [layer.inputs for layer in layers] != sizes[:-1]:
            raise ValueError("a Dense layer's in_features is not the size of the vector before it")
        settings, named = section(_SETTINGS_FILE, True), section(_PROMPTS_FILE, True)
        if unsupported := next(_unsupported(settings, named), None):
            raise ValueError(f"it sets {unsupported}")
        longest = settings.get("max_seq_length")
        longest = longest or section("tokenizer_config.json", True).get("model_max_length")
        return SentenceSettings(
            Pooling(_mode(pooling), layers, normalizes),
            longest and int(longest),
            bool(settings.get("do_lower_case")),
            _prefixes(named),
            tuple(read),
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"model.id: this sentence-transformers model is not supported: {str(error)[:300]}. "
            "Use another model, or save this one again with SentenceTransformer.save."
        ) from None


def dense_files(repository: Repository, pooling: Pooling) -> tuple[Path, ...]:
    """Fetch the weights of the dense layers."""
    names = [f"{dense.folder}/{SINGLE}" for dense in pooling.dense]
    download(repository, names)
    for name in names:
        if not (repository.folder / name).is_file():
            raise InputError(
                f"model.id has no {name}, and pickled weights are never read. Load the model with "
                "sentence-transformers and save it again, which writes safetensors."
            )
    return tuple(repository.folder / name for name in names)


def _check_order(modules: list[_Module]) -> tuple[bool, list[_Module]]:
    """Tell whether the modules end by normalizing, and list the dense ones."""
    kinds = [module.kind for module in modules]
    normalizes = kinds[-1:] == ["Normalize"]
    dense = modules[2 : len(modules) - normalizes]
    expected = ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalizes]
    if kinds != expected:
        raise ValueError(f"its modules are {', '.join(kinds)}, and {_KNOWN}")
    if modules[0].path or any(
        len(PurePath(m.path).parts) != 1 or m.path == ".." for m in modules[1:]
    ):
        raise ValueError(
            "its Transformer must be in its top folder, and each other module just below"
        )
    return normalizes, dense


def _unsupported(settings: dict[str, Any], named: dict[str, Any]) -> Iterator[str]:
    yield from (key for key, value in _REQUIRED.items() if settings.get(key, value) != value)
    yield from (key for key in _UNSUPPORTED if settings.get(key))
    yield from (key for key in ("truncate_dim",) if named.get(key))


def _mode(pooling: dict[str, Any]) -> Any:
    flags = (key.removeprefix("pooling_mode_") for key, on in pooling.items() if on is True)
    modes = pooling.get("pooling_mode") or [
        _MODES.get(f, f) for f in flags if f != "include_prompt"
    ]
    modes = [modes] if isinstance(modes, str) else list(modes)
    if modes not in (["mean"], ["cls"], ["lasttoken"]):
        raise ValueError(f"its Pooling is {' with '.join(modes)}, not mean, cls or lasttoken")
    if not pooling.get("include_prompt", True) and modes != ["lasttoken"]:
        raise ValueError("its Pooling leaves out the prompt's tokens, which a graph cannot tell")
    return modes[0]


def _dense(folder: str, config: dict[str, Any]) -> Dense:
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ("Tanh", "Identity"):
        raise ValueError(f"its Dense has the activation {activation}, not Tanh or Identity")
    names = {config.get(f"module_{side}_name") for side in ("input", "output")}
    if names - {None, "sentence_embedding"} or config.get("use_residual"):
        raise ValueError("its Dense is not a plain layer on the sentence embedding")
    sizes = int(config["in_features"]), int(config["out_features"])
    return Dense(folder, *sizes, bool(config.get("bias", True)), activation == "Tanh")


def _prefixes(named: dict[str, Any]) -> dict[str, str]:
    prompts = {name: str(text) for name, text in (named.get("prompts") or {}).items() if text}
    default = prompts.get(named.get("default_prompt_name") or "", "")
    passage = (prompts[name] for name in ("document", "passage", "corpus") if name in prompts)
    return {"text": default, "query": prompts.get("query", ""), "passage": next(passage, "")}
