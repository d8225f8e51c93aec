"""Fetch and check the model's files, and turn the config's text into tokens."""

import os
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from qexport.bundle.manifest import TEMPLATE_FILE, TOKENIZER_SETTINGS_FILE, by_position
from qexport.cache.digests import Digests, identity
from qexport.cache.store import Entry
from qexport.cache.versions import package_version
from qexport.cache.watch import changed
from qexport.checkpoint.folder import local_side_files
from qexport.checkpoint.layout import read_tensors
from qexport.checkpoint.source import ModelFiles, adapter_files, fetch_text, fetch_weights
from qexport.checkpoint.switchable import (
    about,
    cannot_switch,
    refuse_replacements,
    unchanged_faults,
)
from qexport.checkpoint.text_files import TextFiles
from qexport.config import schema
from qexport.config.sampling import sampler_warnings
from qexport.config.schema import BUILTIN, Config, Data
from qexport.data.advice import data_warnings
from qexport.data.checks import data_faults
from qexport.data.pictures import picture_files
from qexport.data.prepared import CALIBRATION_FILE, PICTURE_FILES, Texts
from qexport.data.sources import data_files, hub_revision, is_hub_dataset
from qexport.data.speculation_prompts import BUILTIN_FILE
from qexport.errors import InputError
from qexport.evaluate.task import check_expected
from qexport.execution.events import Meter, Progress
from qexport.execution.session import Session
from qexport.execution.task import FileDigest, Task
from qexport.files import read_json_object, write_json, write_text
from qexport.genie import qwen_drivers
from qexport.genie.config import TOKENIZER_FILE
from qexport.model.tiling import Tiling
from qexport.plan.checks import check_weights
from qexport.plan.estimates import load_memory
from qexport.plan.planner import Plan
from qexport.plan.runtimes import template_faults
from qexport.text.chat import Chat, ChatFormat
from qexport.text.grammar import Grammar
from qexport.text.tokenizer import Tokenizer
from qexport.text.tools import TOOLS_FILE, read_tools

# More data than this is known by its files' identity, since only its start is ever read. That can
# cost a second tokenizing, but not a calibration, whose key has the tokens themselves.
_HASHED_DATA_BYTES = 64 << 20
_READS_THE_TASK = {"match", "prompt_column", "expected_column", "ignore_columns", "prompt_template"}
_WITH_IMAGES = ("calibration", "evaluation")
WEIGHT_SOURCES = ("weights", "adapter", "adapters")  # the keys of `Loaded.sources` for the model


@dataclass(frozen=True)
class Loaded:
    files: ModelFiles
    entry: Entry
    texts: Texts
    sources: dict[str, Any]  # the checksums of the user's files, for the manifest


@dataclass(frozen=True, kw_only=True)
class LoadTask(Task[Entry]):
    stage = "load"
    packages = ("transformers", "tokenizers", "jinja2")

    config: Config
    files: TextFiles
    switchable: dict[str, Path]  # the adapters' folders
    vocab_size: int
    tiling: Tiling | None
    revisions: dict[str, str | None]  # of the Hub data sets; None if the Hub did not tell

    @classmethod
    def of(cls, plan: Plan) -> "LoadTask":
        names = {data.data for data in plan.config.data_sources().values()}
        revisions = {name: hub_revision(name) for name in names if is_hub_dataset(name)}
        return cls(
            config=plan.config,
            files=plan.text_files,
            switchable={name: adapter.folder for name, adapter in plan.switchable.items()},
            vocab_size=plan.spec.vocab_size,
            tiling=plan.spec.tiling,
            revisions=revisions,
            memory=load_memory(plan.spec, plan.config),
        )

    def _text_files(self) -> dict[str, Path]:
        by_adapter = {name: replace(self.files, adapter=at) for name, at in self.switchable.items()}
        chat = self.config.chat
        named = {"tools": chat.tools, "schema": chat.grammar and chat.grammar.json_schema}
        chat_files = {name: Path(file) for name, file in named.items() if file}
        return (
            self.files.listing()
            | chat_files
            | {
                f"{name}:{part}": file
                for name, files in by_adapter.items()
                for part, file in files.listing().items()
            }
        )

    def input_files(self) -> list[Path]:
        sources = self.config.data_sources().items()
        data = [file for key, data in sources for file in data_files(data.data, key, data.split)]
        return [*self._text_files().values(), *data]

    def depends_on(self, digest: FileDigest) -> object:
        config, sources = self.config, self.config.data_sources().items()
        return [
            {name: digest(file) for name, file in self._text_files().items()},
            {key: data_identity(key, data, self.revisions, digest) for key, data in sources},
            config.evaluation.tokens and config.target.context_lengths[-1],
            [digest(file) for file in data_files(BUILTIN, "evaluation.data")],  # fills the context
            config.target.stop_sequences,
            config.target.speculation
            and [
                config.target.speculation_prompts,
                config.target.longest_prompt,
                digest(BUILTIN_FILE),
            ],
            config.evaluation.prompts and config.evaluation.model_dump(include=_READS_THE_TASK),
            config.chat.model_dump(
                exclude={
                    "template": True,
                    "sampler": True,
                    "tools": True,
                    "grammar": {"json_schema"},
                }
            ),
            self.vocab_size,
            self.tiling
            and [asdict(self.tiling), package_version("pillow"), self._picture_places()],
        ]

    def _picture_places(self) -> object:
        """Say where pictures are looked for. Whether they have changed is for `is_done` to tell."""
        folders = {f"{name}.images": getattr(self.config, name).images for name in _WITH_IMAGES}
        listed = {key: list(map(str, picture_files(name, key))) for key, name in folders.items()}
        return [listed, [data.data for data in self.config.data_sources().values()]]

    def is_done(self, entry: Entry) -> bool:
        if not entry.is_whole():
            return False
        read = read_json_object(entry.path / PICTURE_FILES) if self.tiling else {}
        return all(os.path.isfile(file) and identity(Path(file)) == read[file] for file in read)

    def build(self, folder: Path, meter: Meter) -> None:
        from qexport.data.prepare import prepare_texts
        from qexport.genie.text import check_text, for_a_grammar, for_genie
        from qexport.text.geniex import geniex_template, picture_prompt_obstacle

        chat_format = open_chat_format(self.files, self.vocab_size, self.config.chat)
        tokenizer = chat_format.tokenizer
        shipped = for_genie(tokenizer)
        adds_space = check_text(shipped, tokenizer, chat_format.prompt(Chat.asking("Hello")))
        self._check_adapters(chat_format)
        texts = prepare_texts(self.config, chat_format, adds_space, folder, self.tiling)
        for_geniex = geniex_template(chat_format, self.config.chat.template_options)
        obstacle = for_geniex.obstacle
        if self.tiling and self.tiling.layout == "qwen":
            obstacle = picture_prompt_obstacle(chat_format, qwen_drivers.PICTURE_TOKENS)
        replace(texts, geniex_obstacle=obstacle).save(folder)
        if texts.grammar:
            shipped = for_a_grammar(shipped, texts.sample_prompt)
            try:
                check_grammar(texts.grammar, shipped, chat_format)
            except InputError as error:
                raise InputError(f"chat.grammar: {error}") from None
            write_text(folder / texts.grammar.file_name, texts.grammar.text)
        (folder / TOKENIZER_FILE).write_text(shipped, encoding="utf-8")
        settings = tokenizer.settings()
        if chat_format.template:
            settings["chat_template"] = for_geniex.text
            write_text(folder / TEMPLATE_FILE, chat_format.template)
        write_json(folder / TOKENIZER_SETTINGS_FILE, settings)
        if chat_format.tools:
            write_json(folder / TOOLS_FILE, chat_format.tools)
        for name, revision in self.revisions.items():
            if revision and hub_revision(name) != revision:
                raise changed(f"The data set {name}")

    def _check_adapters(self, base: ChatFormat) -> None:
        """Check that one tokenizer and one template can serve every adapter."""
        for name, folder in self.switchable.items():
            if not TextFiles(folder).listing():
                continue
            with about(name):
                files = replace(self.files, adapter=folder)
                adapted = open_chat_format(files, self.vocab_size, self.config.chat)
            if not adapted.tokenizer.is_like(base.tokenizer):
                raise cannot_switch(name, "tokenizer")
            more_stops = set(adapted.stop_tokens()) - set(base.stop_tokens())
            if adapted.wrappings != base.wrappings or more_stops:
                raise InputError(
                    f"model.adapters.{name} was saved with another chat template or other stop "
                    "tokens, and a bundle has one of each. Set chat.template and "
                    "chat.stop_tokens for all adapters, or export this one separately with "
                    "model.adapter."
                )

    def result(self, entry: Entry) -> Entry:
        return entry


def data_identity(
    key: str, data: Data, revisions: Mapping[str, str | None], digest: FileDigest
) -> object:
    """Identify a source of text and how it is read, for a task's key."""
    settings = data.model_dump(include={*Data.model_fields, "tokens"} - {"data"})
    if data.data in revisions:
        return [settings, data.data, revisions[data.data] or uuid.uuid4().hex]
    found = data_files(data.data, key, data.split)
    identify = digest if _is_small(found) else identity
    return [settings, [(file.suffixes[-2:], identify(file)) for file in found]]


def open_chat_format(files: TextFiles, vocab_size: int, chat: schema.ChatSection) -> ChatFormat:
    tokenizer = Tokenizer(files, vocab_size)
    tools = read_tools(Path(chat.tools)) if chat.tools else None
    found = ChatFormat(
        files, tokenizer, chat.system_prompt, chat.template_options, chat.stop_tokens, tools
    )
    found.check_preamble()
    return found


def check_grammar(grammar: Grammar, shipped_json: str, chat_format: ChatFormat) -> None:
    """Refuse a grammar that XGrammar cannot compile, or that Genie would fail on."""
    import tokenizers

    from qexport.genie.text import check_forced_text
    from qexport.runtime.constraints import Constraints

    shipped = tokenizers.Tokenizer.from_str(shipped_json)
    Constraints(shipped, chat_format.tokenizer.vocab_size, chat_format.stop_tokens()).compile(
        grammar
    )
    check_forced_text(shipped, grammar.fixed_characters())


def load(session: Session, plan: Plan) -> Loaded:
    def downloaded(done: float, total: float) -> None:
        session.meter.send(Progress("download", done, total))

    with session.meter.stage("load"):
        fetch_text(plan.repository)
        task = LoadTask.of(plan)
        pending = session.start(task)
        fetch_weights(plan.repository, downloaded)
        files = plan.model_files()
        session.watch.add(files.weight_files)
        check_weights(plan.repository, plan.base_spec)
        _check_whole_tensors(plan, files)
        _hash(session, files.weight_files)
        entry = pending.result()
    texts = read_texts(session, plan, entry)
    lacking = template_faults(plan.asked_runtimes, texts.geniex_obstacle)
    if faults := [*data_faults(plan.config, texts), *lacking]:
        raise InputError("\n".join(faults))
    return Loaded(files, entry, texts, _sources(task, files, entry, session.cache.digests))


def _check_whole_tensors(plan: Plan, files: ModelFiles) -> None:
    """Compare the tensors that an adapter saved whole with the base's, which the plan lacked."""
    merged = plan.adapter.replacements if plan.adapter else {}
    if not merged and not plan.switchable:
        return
    base = read_tensors(plan.base_spec, files.shards)
    if faults := list(unchanged_faults(plan.adapter, plan.switchable, base)):
        raise InputError("\n".join(faults))
    for name, adapter in plan.switchable.items():
        refuse_replacements(name, adapter, base | merged)


def _is_small(files: Sequence[Path]) -> bool:
    return sum(file.stat().st_size for file in files) <= _HASHED_DATA_BYTES


def _sources(task: LoadTask, model: ModelFiles, entry: Entry, digests: Digests) -> dict[str, Any]:
    def by_name(files: Sequence[Path]) -> dict[str, str]:
        top = os.path.commonpath([file.parent for file in files] or [Path()])
        return {str(file.relative_to(top)): digests.of(file) for file in files}

    def weights(files: Sequence[Path]) -> dict[str, str]:
        """A side file's name may be the user's own, so it stays out of the bundle."""
        beside = local_side_files(files[0].parent) if files else []
        named = by_name([file for file in files if file not in beside])
        return named | by_position(by_name([file for file in files if file in beside]))

    def data(key: str, source: Data) -> dict[str, Any]:
        files = data_files(source.data, key, source.split)
        hashed = by_position(by_name(files)) if _is_small(files) else None
        return {"files": hashed, "revision": task.revisions.get(source.data)}

    return {
        "weights": weights([model.config, *model.shards]),
        "adapter": weights(adapter_files(model.adapter)),
        "adapters": {name: weights(adapter_files(at)) for name, at in task.switchable.items()},
        "data": {key: data(key, source) for key, source in task.config.data_sources().items()},
        "calibration_tokens": digests.of(entry.path / CALIBRATION_FILE, stored=True),
    }


def read_texts(session: Session, plan: Plan, entry: Entry) -> Texts:
    """Read the texts, and give the warnings about them."""
    texts = Texts.load(entry.path)
    check_expected(plan.config.evaluation, texts.prompts)
    sampling = sampler_warnings(plan.config.chat, plan.text_files.generation_config())
    for warning in (*data_warnings(plan.config, plan.spec, texts), *sampling):
        session.warn(warning)
    return texts


def _hash(session: Session, files: Sequence[Path]) -> None:
    """Hash the weights for the quantization's key, while the text is being tokenized."""
    digests = session.cache.digests
    if unread := [file for file in files if not digests.remembered(file)]:
        step = session.meter.progress("load", len(unread))
        with ThreadPoolExecutor(session.options.parallel_jobs) as threads:
            for _ in threads.map(digests.of, unread):
                step()
