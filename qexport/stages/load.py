"""load: tokenize the calibration and evaluation text."""

import itertools
import json
import sys
from pathlib import Path

from qexport.cache.store import Entry
from qexport.config.schema import MAX_SEQUENCE, Config, Data
from qexport.data.prepared import CALIBRATION_FILE, TOKENIZER_FILE, Texts
from qexport.data.readers import read_documents
from qexport.data.records import Document
from qexport.data.tokenizer import Tokenizer
from qexport.data.windows import Window, calibration_windows, cut, overlap, read_tokens
from qexport.errors import InputError
from qexport.events import Meter
from qexport.model.source import ModelFiles
from qexport.model.spec import ModelSpec

SAMPLE_QUESTION = "What is the capital of France?"
MAX_PROMPTS = 64


def load_tokenizer(files: ModelFiles, spec: ModelSpec) -> Tokenizer:
    # transformers imports torch if it can, which takes seconds and which tokenizing never needs.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    return Tokenizer(files, spec.vocab_size)


def tokenize(
    meter: Meter, entry: Entry, config: Config, files: ModelFiles, spec: ModelSpec
) -> None:
    with meter.stage("load"):
        cached = entry.ensure(lambda folder: _tokenize(folder, config, files, spec))
    meter.count("load", 1, cached)


def _tokenize(folder: Path, config: Config, files: ModelFiles, spec: ModelSpec) -> None:
    tokenizer, evaluation = load_tokenizer(files, spec), config.evaluation
    tokenizer.save(folder / TOKENIZER_FILE)
    sample = tokenizer.prompt(SAMPLE_QUESTION)
    calibration = calibration_windows(config.calibration, tokenizer, tokenizer.encode(sample))
    (folder / CALIBRATION_FILE).write_text(json.dumps(calibration))

    windows: list[Window] = []
    full_context: Window = []
    context = config.target.context_lengths[-1]
    if evaluation.tokens:
        wanted = max(evaluation.tokens, context)
        tokens = read_tokens(evaluation, "evaluation.data", wanted, tokenizer)
        windows = cut(
            tokens, evaluation.sequence_length, tokenizer.opening, max(evaluation.tokens, 2)
        )
        full_context = (tokenizer.opening + tokens)[:context]
    prompts = [
        (
            asked if isinstance(asked, str) else asked[0]["content"],
            tokenizer.encode(tokenizer.prompt(asked)),
        )
        for asked in (_read_prompts(evaluation.prompts) if evaluation.prompts else [])
    ]
    for number, (_, ids) in enumerate(prompts, 1):
        if len(ids) > MAX_SEQUENCE:
            raise InputError(
                f"evaluation.prompts: prompt {number} has {len(ids):,} tokens. "
                f"Shorten it to at most {MAX_SEQUENCE:,}."
            )
    Texts(
        evaluation=windows,
        full_context=full_context,
        prompts=prompts,
        sample_prompt=sample,
        sample_ids=tokenizer.encode(sample),
        stop_tokens=tokenizer.stop_tokens(),
        calibration_tokens=sum(map(len, calibration)),
        overlap=overlap(calibration, windows),
    ).save(folder)


def _read_prompts(file: str) -> list[Document]:
    """A prompt for each record of a structured file, and for each line of a plain one."""
    documents = read_documents(Data(data=file), "evaluation.prompts", 1 << 24)
    prompts = list(itertools.islice(documents, MAX_PROMPTS + 1))
    if Path(file).suffix.lower() in ("", ".txt", ".text", ".md"):
        prompts = [
            line.strip() for text in prompts for line in str(text).split("\n") if line.strip()
        ]
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise InputError(f"evaluation.prompts: {file} must hold from 1 to {MAX_PROMPTS} prompts.")
    return prompts
