"""load: tokenize the calibration and evaluation text."""

from pathlib import Path

from qexport.cache.store import Entry
from qexport.config.schema import Config
from qexport.data.prepare import prepare_texts
from qexport.data.prepared import TOKENIZER_FILE
from qexport.execution.events import Meter
from qexport.genie.text import check_text, for_genie
from qexport.model.chat import ChatFormat
from qexport.model.spec import ModelSpec
from qexport.model.text_files import TextFiles
from qexport.model.tokenizer import Tokenizer


def tokenize(meter: Meter, entry: Entry, config: Config, files: TextFiles, spec: ModelSpec) -> None:
    def build(folder: Path) -> None:
        tokenizer = Tokenizer(files, spec.vocab_size)
        texts = prepare_texts(config, ChatFormat(files, tokenizer), folder)
        shipped = for_genie(tokenizer)
        check_text(shipped, tokenizer, texts.sample_prompt)
        (folder / TOKENIZER_FILE).write_text(shipped, encoding="utf-8")

    with meter.stage("load"):
        cached = entry.ensure(build)
    meter.count("load", 1, cached)
