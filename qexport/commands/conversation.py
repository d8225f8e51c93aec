"""Holds a conversation, whichever form of the model answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from qexport.commands.generator import GenerationRequest, Generator, TokenEvent
from qexport.config.schema import Target
from qexport.data.checks import prompt_limit
from qexport.data.pictures import with_pictures
from qexport.errors import InputError
from qexport.text.chat import Chat, Message
from qexport.text.pictures import ProcessedPrompt, Source


@dataclass
class Conversation:
    generator: Generator
    max_tokens: int
    warn: Callable[[str], None]
    system: list[Message] = field(default_factory=list)
    history: list[Message] = field(default_factory=list)

    def say(
        self, question: str, on_text: Callable[[str], None], pictures: Sequence[Source] = ()
    ) -> None:
        """Answer one turn.

        The whole chat is rendered for each, since a template may rewrite earlier ones.
        """
        shown = self._ask(with_pictures(Chat.asking(question), pictures).messages[0])
        pieces: list[str] = []
        space = self.generator.chat_format.tokenizer.own_space

        def hear(heard: TokenEvent) -> None:
            pieces.append(heard.text if any(pieces) else heard.text.removeprefix(space))
            on_text(pieces[-1])

        generator = self.generator
        length = min(self.max_tokens, generator.target.context_lengths[-1] - len(shown.ids))
        settings = length, generator.sampler, generator.grammar
        generator.answer(
            GenerationRequest(
                shown.text, shown.ids, *settings, shown=shown if shown.tiles else None
            ),
            hear,
        )
        self.history.append({"role": "assistant", "content": "".join(pieces).removeprefix(" ")})

    def _ask(self, turn: Message) -> ProcessedPrompt:
        target = self.generator.target
        context = target.context_lengths[-1]
        room = max(min(self.max_tokens, context // 4), target.prefill_length)  # for the answer
        for first in range(0, len(self.history) + 1, 2):
            shown = self.generator.image_processor.show(
                Chat([*self.system, *self.history[first:], turn])
            )
            if len(shown.ids) + room <= context:
                break
        check_fits(shown.ids, target)
        if first:
            self.warn(
                f"The context of {context:,} tokens is full: {first} early turns are forgotten."
            )
        self.history = [*self.history[first:], turn]
        return shown


def check_fits(ids: Sequence[int], target: Target) -> None:
    if len(ids) > target.longest_prompt:
        raise InputError(
            f"The prompt has {len(ids):,} tokens in the chat template, and {prompt_limit(target)}. "
            "Shorten it, or raise target.context_length."
        )
