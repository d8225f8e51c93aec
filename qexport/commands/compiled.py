"""Generates text with the compiled model, through Genie on this host's emulator."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qexport.bundle.contents import lay_out
from qexport.checkpoint.text_files import TextFiles
from qexport.commands.model_source import ModelSource
from qexport.commands.ungated import ungated
from qexport.config.schema import Sampler, Target
from qexport.errors import InputError
from qexport.execution.events import Event, Meter, Piece
from qexport.execution.session import Options, Session
from qexport.execution.task import Job
from qexport.files import read_json_object
from qexport.genie.config import (
    GENIE_CONFIG,
    NO_GRAMMAR,
    TOKEN_TABLE,
    TOKENIZER_FILE,
    genie_sampler,
    grammar_settings,
    merged,
)
from qexport.model.tiling import Tiling
from qexport.pipeline import session_for
from qexport.runtime.interface import GenerationRequest, TokenEvent
from qexport.stages.load import check_grammar, open_chat_format
from qexport.stages.runtime_files import runtime_files
from qexport.text.chat import ChatFormat
from qexport.text.grammar import Grammar
from qexport.text.json_schema import enforceable
from qexport.text.pictures import ImageProcessor

_UNENFORCED = "The bundle's grammar may allow answers that its JSON Schema does not."


@dataclass(frozen=True, kw_only=True)
class _GenerateJob(Job[None]):
    stage = "generate"
    native: bool = True

    folder: Path
    adapter: str | None
    prompt: str | list[str | bytes]  # with pictures, its texts and its tiles' pixels
    tiling: Tiling | None
    max_tokens: int
    sampler: dict[str, Any] | None  # None is the bundle's own
    grammar: Grammar | None

    def run(self, meter: Meter) -> None:
        from qexport.genie.dialog import Dialog
        from qexport.genie.pipeline import Pipeline, node_configs

        def send(text: str) -> None:
            meter.send(Piece(text))

        os.chdir(self.folder)
        config = read_json_object(Path(GENIE_CONFIG))
        config["dialog"]["max-num-tokens"] = self.max_tokens
        # Polling lowers a device's latency. On a host, its spinning threads starve the emulator.
        config["dialog"]["engine"]["backend"]["QnnHtp"]["poll"] = False
        if self.sampler:
            config["dialog"]["sampler"] = genie_sampler(self.sampler)
        config["dialog"]["context"].pop("grammar", None)
        with tempfile.NamedTemporaryFile() as file:
            if self.grammar:
                Path(file.name).write_text(self.grammar.text, encoding="utf-8")
                settings = grammar_settings(self.grammar.kind, file.name)
                config["dialog"] = merged(config["dialog"], settings)
            if not isinstance(self.prompt, str):
                assert self.tiling
                Pipeline(node_configs(config["dialog"], self.tiling), send).ask(self.prompt)
                return
            dialog = Dialog(config)
        if self.adapter:
            dialog.apply_adapter(self.adapter)
        dialog.ask(self.prompt, send)


@dataclass
class GenieRuntime:
    """The `Runtime` of the compiled model. Each request starts Genie in a child process."""

    session: Session
    folder: Path
    chat_format: ChatFormat
    target: Target
    adapter: str | None
    tiling: Tiling | None

    def __post_init__(self) -> None:
        self.image_processor = ImageProcessor(self.chat_format, self.tiling)
        dialog = read_json_object(self.folder / GENIE_CONFIG)["dialog"]
        names = {"seed": "seed", "temp": "temperature", "top-k": "top_k", "top-p": "top_p"}
        self.sampler = Sampler(**{names[k]: v for k, v in dialog["sampler"].items() if k in names})
        self._has_token_table = TOKEN_TABLE in dialog
        self.grammar: Grammar | None = None
        if settings := dialog["context"].get("grammar"):
            text = (self.folder / settings["file"]).read_text(encoding="utf-8")
            self.grammar = Grammar(settings["type"], text)
            if self.grammar.kind == "json-schema":
                self._warn_if_unenforced(json.loads(text))

    def _warn_if_unenforced(self, schema: dict[str, Any]) -> None:
        """Warn of a shipped schema that XGrammar enforces only in part, as it will on a device."""
        try:
            if enforceable(schema) != schema:
                self.session.warn(f"{_UNENFORCED} Export the bundle again.")
        except InputError as error:
            self.session.warn(f"{_UNENFORCED} {error}")

    def generate(self, request: GenerationRequest, on_token: Callable[[TokenEvent], None]) -> bool:
        if not request.max_tokens:
            return False
        prompt: str | list[str | bytes] = request.prompt
        if (images := request.image_prompt) and self.tiling:
            pixels = {key: self.tiling.pixels(tile).tobytes() for key, tile in images.tiles.items()}
            prompt = [part if isinstance(part, str) else pixels[part] for part in images.parts]
        elif self.chat_format.tokenizer.encode(request.prompt) != list(request.ids):
            raise InputError(
                "Genie is given the prompt as text, and would tokenize this one differently. "
                "Give it as text, or leave out --compiled."
            )
        if request.grammar and self._has_token_table:
            raise InputError(f"Leave out the grammar or --compiled: {NO_GRAMMAR}.")
        if request.grammar and self.target.speculation:
            raise InputError(
                "Genie's speculative dialog has not been tested with a grammar. Leave out the "
                "grammar or --compiled, or use --set target.speculation=false."
            )
        if request.grammar and request.grammar != self.grammar:
            shipped = (self.folder / TOKENIZER_FILE).read_text(encoding="utf-8")
            check_grammar(request.grammar, shipped, self.chat_format)
        job = _GenerateJob(
            folder=self.folder,
            adapter=self.adapter,
            prompt=prompt,
            tiling=self.tiling,
            max_tokens=request.max_tokens,
            sampler=None if request.sampler == self.sampler else request.sampler.model_dump(),
            grammar=request.grammar,
        )
        # Under a grammar, Genie also prints the token that ends the answer.
        stops = set(map(self.chat_format.tokenizer.piece, self.chat_format.stop_tokens()))
        pieces = 0

        def on_event(event: Event) -> None:
            nonlocal pieces
            if isinstance(event, Piece) and event.text and event.text not in stops:
                pieces += 1
                on_token(TokenEvent(event.text))

        self.session.executor.submit(job, self.session.log, on_event).result()
        return pieces < request.max_tokens


@contextlib.contextmanager
def open_compiled(
    model_source: ModelSource, options: Options, adapter: str | None
) -> Iterator[GenieRuntime]:
    config, bundle = model_source.config, model_source.bundle
    chips = config.target.soc
    if bundle and not model_source.changed and model_source.runs_as_it_is():
        settings = read_json_object(bundle / GENIE_CONFIG)["dialog"]["context"]
        stops = settings["eos-token"] if isinstance(settings["eos-token"], list) else []
        chat = config.chat.model_copy(update={"stop_tokens": stops})
        with session_for(config, options) as session:
            chat_format = open_chat_format(TextFiles(bundle), settings["n-vocab"], chat)
            stored = (model_source.manifest or {}).get("tiling")
            tiling = Tiling(**stored) if stored else None
            session.recorder.close()  # or it would sample the memory for as long as a server runs
            yield GenieRuntime(session, bundle, chat_format, config.target, adapter, tiling)
        return

    first = chips[0] if isinstance(chips, list) else chips
    with (
        ungated(
            model_source, options, "compile", soc=first, weight_sharing=False, backend="local"
        ) as run,
        tempfile.TemporaryDirectory() as folder,
    ):
        plan, (target,) = run.plan, run.targets
        if not target.soc.has_genie:
            raise InputError(
                f"Genie does not support {target.soc.id}. Use --set target.soc=SM8750."
            )
        if not plan.runs_in_genie:
            raise InputError(
                "These graphs are for GenieX alone, which does not run on this host. Use --set "
                "target.runtime=genie, or try the same quantized model with `qexport chat`."
            )
        binaries = run.compile()[target.soc.id]
        plan, model = run.final_plan(), run.pipeline.final_model.result()
        assert model is not None
        files = runtime_files(run.session, plan, run.loaded, model, target, binaries)
        lay_out(files, Path(folder))
        chat_format = open_chat_format(plan.text_files, plan.spec.vocab_size, config.chat)
        tiling = plan.spec.tiling
        run.session.recorder.close()
        limits = plan.config.target
        yield GenieRuntime(run.session, Path(folder), chat_format, limits, adapter, tiling)
