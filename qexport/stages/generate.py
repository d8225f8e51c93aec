"""Generation through Genie, from a folder laid out like a bundle."""

import json
import os
from pathlib import Path

from qexport.errors import InputError
from qexport.execution.events import Meter, Piece
from qexport.genie.dialog import GENIE_CONFIG, Dialog
from qexport.model.chat import Chat, ChatFormat
from qexport.model.spec import ModelSpec
from qexport.model.text_files import TextFiles
from qexport.model.tokenizer import Tokenizer


def _open(folder: Path, max_tokens: int) -> Dialog:
    """A greedy dialog from the folder's own config.

    Polling lowers a device's latency. On a host, its spinning threads only starve the emulator.
    """
    os.chdir(folder)
    config = json.loads(Path(GENIE_CONFIG).read_text())
    config["dialog"]["max-num-tokens"] = max_tokens
    config["dialog"]["sampler"] |= {"temp": 0, "top-k": 1}
    config["dialog"]["engine"]["backend"]["QnnHtp"]["poll"] = False
    return Dialog(config)


def answer(
    meter: Meter,
    folder: Path,
    files: TextFiles,
    spec: ModelSpec,
    question: str,
    max_tokens: int,
    context: int,
) -> None:
    tokenizer = Tokenizer(files, spec.vocab_size)
    prompt = ChatFormat(files, tokenizer).prompt(Chat.asking(question))
    if (length := len(tokenizer.encode(prompt))) >= context:
        raise InputError(
            f"The prompt has {length:,} tokens in the chat template, and the context holds "
            f"{context:,}. Shorten it, or raise target.context_length."
        )
    _open(folder, max_tokens).ask(prompt, lambda text: meter.send(Piece(text)))
