"""Answers with the simulated quantized model, or the float one, in this process."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from tokenizers import Tokenizer
from torch import Tensor

from qexport import host
from qexport.commands.generator import GenerationRequest, Score, TokenEvent
from qexport.commands.model_source import ModelSource
from qexport.commands.prefixes import Prefixes, score
from qexport.commands.ungated import ungated
from qexport.config.sampling import resolve_sampler
from qexport.config.schema import Sampler, Target
from qexport.execution.session import Options
from qexport.genie.text import for_a_grammar, for_genie
from qexport.plan.estimates import evaluate_memory
from qexport.quantize.device import open_on_device
from qexport.runtime.constraints import Constraints
from qexport.runtime.conversation import HostRuntime
from qexport.runtime.models import FloatModel, Resident, SimulatedModel, Streamed
from qexport.stages.load import open_chat_format
from qexport.text.chat import Chat, ChatFormat
from qexport.text.grammar import Grammar
from qexport.text.pictures import ImageProcessor

_MOST_HELD = 8  # tokens; bytes that make no character by then never will


class SimulatedSpeaker:
    def __init__(
        self,
        model: Streamed,
        chat_format: ChatFormat,
        sampler: Sampler,
        grammar: Grammar | None,
        target: Target,
    ) -> None:
        self.chat_format, self.sampler, self.grammar = chat_format, sampler, grammar
        self.target, self._runtime = target, HostRuntime(model)
        self.image_processor = ImageProcessor(chat_format, model.spec.tiling)
        self.prefixes, self._stops = Prefixes(self._runtime), chat_format.stop_tokens()

    @cached_property
    def _shipped(self) -> Tokenizer:
        """Give the tokenizer as a bundle with a grammar has it, which decodes each token alike."""
        prompt = self.chat_format.prompt(Chat.asking("Hi"))
        return Tokenizer.from_str(for_a_grammar(for_genie(self.chat_format.tokenizer), prompt))

    @cached_property
    def _constraints(self) -> Constraints:
        return Constraints(self._shipped, self.chat_format.tokenizer.vocab_size, self._stops)

    def _spell(self, held: list[int]) -> str:
        """Take the text of the held tokens, unless they end in the middle of a character."""
        text: str = self._shipped.decode(held, skip_special_tokens=False)
        if text.endswith("\ufffd") and len(held) < _MOST_HELD:
            return ""
        held.clear()
        return text

    @torch.inference_mode()
    def answer(self, ask: GenerationRequest, hear: Callable[[TokenEvent], None]) -> bool:
        matcher = self._constraints.compile(ask.grammar).start() if ask.grammar else None
        self._runtime.model.see(ask.shown.tiles if ask.shown else {})
        tokens, generator = list(ask.ids), torch.Generator().manual_seed(ask.sampler.seed)
        conversation, logits, scores = self.prefixes.read(
            list(tokens), ask.scores_prompt, ask.check
        )
        for own in scores:
            hear(TokenEvent("", own, of_prompt=True))
        held: list[int] = []
        left, ended = ask.max_tokens, False
        while left > 0:
            allowed = matcher.allowed(logits) if matcher else logits.cpu()
            token = sample(allowed, ask.sampler, generator)
            if ended := token in self._stops:
                hear(TokenEvent("", score(logits, token), is_stop=True))
                break
            jumped = matcher.accept(token) if matcher else []
            certain = (Score(forced, 0.0, [(forced, 0.0)]) for forced in jumped)
            for own in [score(logits, token), *certain][:left]:
                held.append(own.token)
                hear(TokenEvent(self._spell(held), own))
            if (left := left - 1 - len(jumped)) > 0:
                tokens += jumped or [token]
                logits = self._runtime.step([(conversation, jumped or [token])])[0]
        if len(tokens) > len(ask.ids):
            self.prefixes.reached(tokens, conversation, logits)
        return ended


def sample(logits: Tensor, sampler: Sampler, generator: torch.Generator) -> int:
    if not sampler.temperature:
        return int(logits.argmax())
    best = logits.topk(min(sampler.top_k or len(logits), len(logits)))
    probabilities = ((best.values - best.values[0]) / max(sampler.temperature, 1e-30)).softmax(0)
    probabilities[probabilities.cumsum(0) - probabilities >= sampler.top_p] = 0
    return int(best.indices[torch.multinomial(probabilities, 1, generator=generator)])


@contextlib.contextmanager
def open_simulated(
    model_source: ModelSource, options: Options, quantized: bool, adapter: str | None
) -> Iterator[SimulatedSpeaker]:
    """Open the model. It reads its layers as it needs them, so the cache stays leased meanwhile."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(host.threads())
    with ungated(model_source, options, "convert") as run:
        plan, config = run.plan, run.plan.config
        applied = None if adapter is None else list(plan.switchable).index(adapter)
        checkpoint = open_on_device(
            run.loaded.files, plan.spec, options.device, run.session.warn, applied
        )
        model: Streamed = FloatModel(checkpoint)
        if quantized:
            model = SimulatedModel(run.quantize().open(applied), checkpoint)
        run.session.recorder.close()  # or it would sample the memory for as long as a server runs
        yield SimulatedSpeaker(
            Resident(model, options.memory * 3 // 4 - evaluate_memory(plan.spec, config)),
            open_chat_format(plan.text_files, plan.spec.vocab_size, config.chat),
            resolve_sampler(config.chat, plan.text_files.generation_config()),
            run.loaded.texts.grammar,
            config.target,
        )
