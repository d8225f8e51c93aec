"""Turns the text that a config names into the tokens that the later stages read."""

import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from qexport.config.schema import BUILTIN, Config
from qexport.data import windows
from qexport.data.held_out import HeldOut, read_held_out
from qexport.data.image_prompts import ImagePrompts
from qexport.data.overlap import CalibratedText
from qexport.data.prepared import CALIBRATION_FILE, DOCUMENTS_FILE, Texts
from qexport.data.questions import TaskPrompts, read_questions
from qexport.data.records import Fields
from qexport.data.speculation_prompts import choose_prompts
from qexport.data.windows import ASSISTANT, TEMPLATE, Corpus, Window
from qexport.model.tiling import Tiling
from qexport.text.chat import Chat, ChatFormat
from qexport.text.fixed_start import fixed_start
from qexport.text.grammar import read_grammar
from qexport.text.quoting import listed, shortened

_QUESTION = "What is the capital of France?"


@dataclass(frozen=True)
class _Sets:
    """The config's three sets of data, read and tokenized."""

    calibration: Corpus
    calibration_tokens: int
    held_out: HeldOut
    held_out_pictures: list[Window]
    task: TaskPrompts

    @property
    def corpora(self) -> dict[str, Corpus]:
        held_out, prompts = self.held_out.corpus, self.task.corpus
        return {"calibration": self.calibration, "evaluation": held_out, "prompts": prompts}


def prepare_texts(
    config: Config,
    chat_format: ChatFormat,
    adds_space: bool,
    folder: Path,
    tiling: Tiling | None = None,
) -> Texts:
    pictures = ImagePrompts(config, chat_format, tiling, folder)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        new_fields = partial(
            Fields,
            takes_pictures=bool(tiling),
            takes_tools=chat_format.takes_tools,
            picture_folder=Path(scratch),
        )
        sets = _read_sets(config, chat_format, pictures, new_fields, folder)
    if tiling:
        pictures.save()
    _write_documents(sets.corpora, folder)
    picture_turn = pictures.first_turn() if tiling else []
    return _texts(config, chat_format, sets, adds_space, picture_turn, pictures.faults)


def _read_sets(
    config: Config,
    chat_format: ChatFormat,
    pictures: ImagePrompts,
    new_fields: Callable[[], Fields],
    folder: Path,
) -> _Sets:
    """Read and save the calibration's windows, and then the sets that must not overlap them."""
    pool, fields = windows.calibration_pool(config.calibration), new_fields()
    corpus = windows.read_corpus(config.calibration, "calibration.data", pool, chat_format, fields)
    text_windows, calibrated = _cut_calibration(config, corpus, chat_format)
    with_pictures = pictures.calibration(corpus.with_pictures) if fields.takes_pictures else []
    (folder / CALIBRATION_FILE).write_text(json.dumps(text_windows + with_pictures))

    held_out, held_out_pictures = HeldOut(), []
    if config.evaluation.tokens:
        held_out = read_held_out(config, chat_format, new_fields(), calibrated)
        if fields.takes_pictures:
            held_out_pictures = pictures.held_out(held_out.corpus.with_pictures)
    task = read_questions(
        config.evaluation, chat_format, new_fields(), pictures, calibrated.questions
    )
    return _Sets(corpus, sum(map(len, text_windows)), held_out, held_out_pictures, task)


def _texts(
    config: Config,
    chat_format: ChatFormat,
    sets: _Sets,
    adds_space: bool,
    picture_turn: list[str],
    picture_faults: list[str],
) -> Texts:
    """Gather the sets, and all that later stages need to know of the chat format."""
    tokenizer, grammar = chat_format.tokenizer, config.chat.grammar
    sample = chat_format.prompt(Chat.asking(config.chat.sample_prompt or _QUESTION))
    scored, assistant = _cut_evaluation(config, sets.held_out.corpus, tokenizer.opening)
    first_turn, later_turn = chat_format.wrappings
    fixed = fixed_start(tokenizer, first_turn)
    ending_fault = chat_format.ending_fault(config.target.stop_sequences)
    task = [question.ids for question in sets.task.questions]
    chats = sets.calibration.chats * (config.calibration.data != BUILTIN)
    return Texts(
        evaluation=scored,
        assistant=assistant,
        first_turn=first_turn,
        later_turn=later_turn,
        closing=chat_format.closing,
        call_format=chat_format.call_format,
        grammar=read_grammar(grammar.json_schema, grammar.regex) if grammar else None,
        dates=chat_format.dates(),
        empty_prompt_tokens=len(tokenizer.encode(first_turn.before + first_turn.after)),
        adds_space=adds_space,
        full_context=sets.held_out.full_context,
        filler_tokens=sets.held_out.filler_tokens,
        prompts=sets.task.questions,
        pictures=sets.held_out_pictures,
        picture_turn=picture_turn,
        sample_prompt=sample,
        sample_ids=tokenizer.encode(sample),
        probe_ids=_probe_ids(chat_format),
        has_template=chat_format.has_template,
        system_turn=chat_format.system_turn(),
        fixed_start=fixed,
        fixed_tokens=len(tokenizer.encode(fixed)),
        stop_tokens=chat_format.stop_tokens(),
        stop_texts=list(filter(str.strip, map(tokenizer.piece, chat_format.stop_tokens()))),
        stop_sequences=config.target.stop_sequences,
        calibration_tokens=sets.calibration_tokens,
        speculation=choose_prompts(config.target, chat_format, task, chats)
        if config.target.speculation
        else None,
        overlap=sets.held_out.overlap,
        warnings=[*chat_format.warnings(), *_unused_text(sets.corpora)],
        faults=[*filter(None, [ending_fault]), *picture_faults, *sets.task.faults],
    )


def _probe_ids(chat_format: ChatFormat) -> Window:
    return chat_format.tokenizer.encode(chat_format.prompt(Chat.asking(_QUESTION)))


def _cut_evaluation(
    config: Config, corpus: Corpus, opening: Window
) -> tuple[list[Window], list[list[int]]]:
    """Cut the held-out windows, and list the positions of the assistant's tokens in each."""
    length, tokens = config.evaluation.sequence_length, max(config.evaluation.tokens, 2)
    authors = windows.cut(corpus.authors, length, [TEMPLATE] * len(opening), tokens)
    assistant = [[at for at, author in enumerate(w) if author == ASSISTANT] for w in authors]
    return windows.cut(corpus.tokens, length, opening, tokens), assistant


def _cut_calibration(
    config: Config, corpus: Corpus, chat_format: ChatFormat
) -> tuple[list[Window], CalibratedText]:
    """Cut the calibration windows, and note which of the corpus's tokens they hold."""
    opening = chat_format.tokenizer.opening
    template_ids = _probe_ids(chat_format) if chat_format.has_template else []
    cut = partial(windows.calibration_windows, config.calibration)
    positions = cut(range(len(corpus.tokens)), [-1] * len(opening), [-1] * len(template_ids))
    return cut(corpus.tokens, opening, template_ids), CalibratedText(corpus, positions)


def _write_documents(corpora: dict[str, Corpus], folder: Path) -> None:
    documents = {
        name: [{"text": text, "ids": ids} for text, ids in corpus.documents]
        for name, corpus in corpora.items()
    }
    fields = {
        name: {"used": sorted(corpus.fields.used), "ignored": sorted(corpus.fields.ignored)}
        for name, corpus in corpora.items()
    }
    (folder / DOCUMENTS_FILE).write_text(json.dumps(documents | {"fields": fields}))


def _unused_text(corpora: dict[str, Corpus]) -> Iterator[str]:
    keys = ("calibration.data", "evaluation.data", "evaluation.prompts")
    see = "`qexport data CONFIG` shows what the model gets"
    for key, corpus in zip(keys, corpora.values(), strict=True):
        if unused := listed(sorted(corpus.fields.unused_text - corpus.fields.dropped.keys())):
            yield f"{key}: the text in {unused} goes unused. {see}; docs/data.md lists the fields."
        if left_out := shortened(", ".join(sorted(corpus.left_out)), 300):
            yield f"{key}: the model's chat format leaves out the data's {left_out}. {see}."
