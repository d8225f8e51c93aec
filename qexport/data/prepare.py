"""Turns the text that a config names into the tokens that the later stages read."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from qexport.config.schema import MAX_SEQUENCE, Config, Evaluation
from qexport.data import windows
from qexport.data.expected import Expected, with_calls_read
from qexport.data.prepared import CALIBRATION_FILE, DOCUMENTS_FILE, Question, Texts
from qexport.data.prompts import read_prompts
from qexport.data.records import Fields
from qexport.data.seen import Seen
from qexport.data.templated import render_data
from qexport.data.windows import ASSISTANT, TEMPLATE, Corpus, Window
from qexport.errors import InputError
from qexport.model.tiling import Tiling
from qexport.text.chat import Chat, ChatFormat
from qexport.text.fixed_start import fixed_start
from qexport.text.grammar import read_grammar
from qexport.text.pictures import pictures_of, thumbnail, without_pictures
from qexport.text.thinking import opened_by

_QUESTION = "What is the capital of France?"


def prepare_texts(
    config: Config,
    chat_format: ChatFormat,
    adds_space: bool,
    folder: Path,
    tiling: Tiling | None = None,
) -> Texts:
    calibration, evaluation, tokenizer = (
        config.calibration,
        config.evaluation,
        chat_format.tokenizer,
    )
    sample = chat_format.prompt(Chat.asking(config.chat.sample_prompt or _QUESTION))
    probe_ids = tokenizer.encode(chat_format.prompt(Chat.asking(_QUESTION)))
    opening = tokenizer.opening
    lead = probe_ids if chat_format.has_template else []

    def blank(ids: Window) -> Window:
        return [TEMPLATE] * len(ids)

    def scored(tokens: list[int], opening: Window) -> list[Window]:
        return windows.cut(tokens, evaluation.sequence_length, opening, max(evaluation.tokens, 2))

    pool = windows.calibration_pool(calibration)
    seen = windows.read_corpus(calibration, "calibration.data", pool, chat_format, bool(tiling))
    chosen = windows.calibration_windows(calibration, seen.tokens, opening, lead)
    pictures = Seen(config, chat_format, tiling)
    with_pictures = pictures.calibration(seen.with_pictures) if tiling else []
    (folder / CALIBRATION_FILE).write_text(json.dumps(chosen + with_pictures))

    held_out, context = Corpus(), config.target.context_lengths[-1]
    if evaluation.tokens:
        wanted = max(evaluation.tokens, context)
        held_out = windows.read_corpus(
            evaluation, "evaluation.data", wanted, chat_format, bool(tiling)
        )
    about_pictures = (
        pictures.held_out(held_out.with_pictures) if tiling and evaluation.tokens else []
    )
    asked = Corpus(fields=Fields(takes_pictures=bool(tiling)))
    prompts = _read_prompts(evaluation, chat_format, asked, pictures) if evaluation.prompts else []
    if tiling:
        pictures.save(folder)

    corpora = {"calibration": seen, "evaluation": held_out, "prompts": asked}
    _write_documents(corpora, folder)
    seen_authors = windows.calibration_windows(
        calibration, seen.authors, blank(opening), blank(lead)
    )
    scored_windows, authors = (
        scored(held_out.tokens, opening),
        scored(held_out.authors, blank(opening)),
    )
    first_turn, later_turn = chat_format.wrappings
    fixed = fixed_start(tokenizer, first_turn)
    return Texts(
        evaluation=scored_windows,
        assistant=[[at for at, author in enumerate(w) if author == ASSISTANT] for w in authors],
        first_turn=first_turn,
        later_turn=later_turn,
        closing=chat_format.closing,
        call_format=chat_format.call_format,
        grammar=read_grammar(config.chat.grammar.json_schema, config.chat.grammar.regex)
        if config.chat.grammar
        else None,
        dates=chat_format.dates(),
        empty_prompt_tokens=len(tokenizer.encode(first_turn.before + first_turn.after)),
        adds_space=adds_space,
        full_context=(opening + held_out.tokens)[:context] if evaluation.tokens else [],
        prompts=prompts,
        pictures=about_pictures,
        picture_turn=pictures.first_turn() if tiling else [],
        sample_prompt=sample,
        sample_ids=tokenizer.encode(sample),
        probe_ids=probe_ids,
        has_template=chat_format.has_template,
        system_turn=chat_format.system_turn(),
        fixed_start=fixed,
        fixed_tokens=len(tokenizer.encode(fixed)),
        stop_tokens=chat_format.stop_tokens(),
        calibration_tokens=sum(map(len, chosen)),
        overlap=windows.overlap(
            windows.own_text(chosen, seen_authors), windows.own_text(scored_windows, authors)
        ),
        warnings=[*chat_format.warnings(), *_unused_text(corpora)],
    )


def _read_prompts(
    settings: Evaluation, chat_format: ChatFormat, asked: Corpus, pictures: Seen
) -> list[Question]:
    questions = []
    for number, prompt in enumerate(read_prompts(settings, asked.fields), 1):
        text = render_data(
            chat_format, without_pictures(prompt.chat), "evaluation.prompts", ask=True
        )
        ids = chat_format.tokenizer.encode(text[: 32 * MAX_SEQUENCE])
        if len(ids) > MAX_SEQUENCE or len(text) > 32 * MAX_SEQUENCE:
            raise InputError(
                f"evaluation.prompts: prompt {number} is too long. "
                f"Shorten it to at most {MAX_SEQUENCE:,} tokens."
            )
        if shown := pictures_of(prompt.chat):
            ids = pictures.ids(prompt.chat, f"evaluation.prompts: prompt {number}")
        asked.documents.append((text, ids))
        asked.left_out |= prompt.chat.missing_from(text)
        expected = prompt.expected
        tools = chat_format.with_preamble(prompt.chat).tools
        if expected and (settings.match == "tool_call" or (tools and settings.match == "exact")):
            expected = with_calls_read(expected, chat_format.call_format)
        answer = expected, _fewest_tokens(expected, chat_format)
        labels = prompt.id, prompt.category
        questions.append(
            Question(
                prompt.last_question,
                ids,
                *answer,
                *labels,
                tools,
                opened_by(text),
                tuple(map(thumbnail, shown)),
            )
        )
    return questions


def _fewest_tokens(expected: Expected | None, chat_format: ChatFormat) -> int:
    """Count a right answer's fewest tokens. Matching ignores white space, so layouts may differ."""
    if not expected:
        return 0
    forms = set()
    calls = "".join(f"{call.name}{json.dumps(call.arguments)}" for call in expected.calls)
    marks = chat_format.call_format.opener + chat_format.call_format.closer
    for text in expected.texts or [calls + marks]:
        text = text.strip().replace("\ufffd", "")  # it may stand for a single byte
        forms |= {text, " ".join(text.split())}
        with contextlib.suppress(ValueError, RecursionError):
            forms.add(json.dumps(json.loads(text), ensure_ascii=False, separators=(",", ":")))
    return min(len(chat_format.tokenizer.encode(form)) for form in forms)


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
        if unused := ", ".join(map(repr, sorted(corpus.fields.unused_text))):
            yield f"{key}: the text in {unused} goes unused. {see}; docs/data.md lists the fields."
        if left_out := ", ".join(sorted(corpus.left_out)):
            yield f"{key}: the model's chat format leaves out the data's {left_out}. {see}."
