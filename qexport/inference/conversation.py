"""Answers a prompt with the compiled model, through Genie on this host."""

import json
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from qexport.config.schema import Config
from qexport.errors import InputError
from qexport.execution.events import Meter, Piece
from qexport.execution.session import Options
from qexport.execution.task import Job
from qexport.genie.config import GENIE_CONFIG
from qexport.inference.ungated import compile_ungated, with_target
from qexport.model.text_files import TextFiles
from qexport.pipeline import session_for
from qexport.qnn.socs import GENIE_ARCH
from qexport.stages.package import runtime_files
from qexport.stages.plan import plan as plan_stage


@dataclass(frozen=True, kw_only=True)
class _Answer(Job[None]):
    stage = "generate"
    native: bool = True

    folder: Path
    files: TextFiles
    question: str
    max_tokens: int

    def run(self, meter: Meter) -> None:
        from qexport.genie.dialog import Dialog
        from qexport.model.chat import Chat, ChatFormat
        from qexport.model.tokenizer import Tokenizer

        os.chdir(self.folder)
        config = json.loads(Path(GENIE_CONFIG).read_text())
        context = config["dialog"]["context"]
        tokenizer = Tokenizer(self.files, context["n-vocab"])
        prompt = ChatFormat(self.files, tokenizer).prompt(Chat.asking(self.question))
        if (length := len(tokenizer.encode(prompt))) >= context["size"]:
            raise InputError(
                f"The prompt has {length:,} tokens in the chat template, and the context holds "
                f"{context['size']:,}. Shorten it, or raise target.context_length."
            )
        config["dialog"]["max-num-tokens"] = self.max_tokens
        # Polling lowers a device's latency. On a host, its spinning threads starve the emulator.
        config["dialog"]["engine"]["backend"]["QnnHtp"]["poll"] = False
        Dialog(config).ask(prompt, lambda text: meter.send(Piece(text)))


def generate(config: Config, options: Options, prompt: str, max_tokens: int) -> None:
    """The answer goes to the options' listener, piece by piece."""
    chips = config.target.soc
    first = chips[0] if isinstance(chips, list) else chips
    config = with_target(config, soc=first, weight_sharing=False, backend="local")
    with session_for(config, replace(options, until="compile")) as session:
        plan, targets = plan_stage(session, config)
        (target,) = targets
        if target.soc.htp_arch < GENIE_ARCH:
            raise InputError(
                f"Genie does not support {target.soc.id}. Use --set target.soc=SM8750."
            )
        loaded, _, _, compiled = compile_ungated(session, plan, targets)
        files = runtime_files(plan, loaded, target, compiled[target.soc.id])
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                if isinstance(content, bytes):
                    Path(folder, name).write_bytes(content)
                else:
                    Path(folder, name).symlink_to(content.file)
            job = _Answer(
                folder=Path(folder), files=loaded.files.text, question=prompt, max_tokens=max_tokens
            )
            session.submit(job).result()
