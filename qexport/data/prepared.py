"""The files that the load stage leaves for the others."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from qexport.data.expected import Expected
from qexport.data.speculation_prompts import SpeculationPrompts
from qexport.text.chat import Wrapping
from qexport.text.grammar import Grammar
from qexport.text.tool_calls import CallFormat

CALIBRATION_FILE = "calibration.json"  # apart, so that its checksum can key the quantization
DOCUMENTS_FILE = "documents.json"  # what `qexport data` shows
PICTURE_FILES = "pictures.json"  # the identity of each picture's file, as it was read
_FILE = "texts.json"


@dataclass(frozen=True)
class Question:
    asked: str  # the user's last turn
    ids: list[int]  # of the whole prompt, in the chat template
    expected: Expected | None
    expected_tokens: int  # the fewest in which a model could say that
    id: str | None = None
    category: str | None = None
    tools: list[dict[str, Any]] | None = None
    thinking: str = ""  # the mark that opens the model's thinking, if the prompt ends with it
    thumbnails: tuple[str, ...] = ()  # of its pictures, as data URLs
    was_calibrated: bool = False  # calibration had this question, or one of its pictures


@dataclass(frozen=True)
class Texts:
    evaluation: list[list[int]]
    assistant: list[list[int]]  # in each of those windows, the positions of the assistant's tokens
    full_context: list[int]
    filler_tokens: int  # of those, how many come after the end of evaluation.data
    prompts: list[Question]
    pictures: list[list[int]]  # held-out prompts with pictures, whose answers are scored
    picture_turn: list[
        str
    ]  # a first turn's texts, before a picture, after it, and after the question
    probe_ids: list[int]  # a fixed prompt, on which the float model and the graphs are checked
    sample_prompt: str
    sample_ids: list[int]
    has_template: bool
    system_turn: Wrapping | None  # around a system prompt, up to the user's text
    fixed_start: str  # of every first turn, which an app can run once and save
    fixed_tokens: int
    stop_tokens: list[int]
    stop_texts: list[str]  # of those, the ones that are not mere white space
    stop_sequences: list[str]  # texts at which Genie ends an answer too
    first_turn: Wrapping
    later_turn: Wrapping | None
    closing: str  # the stop token that stands between an answer and a later turn
    dates: list[tuple[str, str]]  # that the template put into those, with strftime's format
    call_format: CallFormat
    grammar: Grammar | None
    empty_prompt_tokens: int
    adds_space: bool  # whether the bundle's tokenizer decodes with a space before the text
    calibration_tokens: int
    overlap: float  # the share of the evaluation text that was left out, as calibration saw it
    warnings: list[str]  # about the template, and about text that goes unused
    faults: list[str]  # that reading found, and that stop a run
    speculation: SpeculationPrompts | None = None
    geniex_obstacle: str | None = None  # why GenieX cannot write these prompts

    @property
    def windows_to_run(self) -> list[list[int]]:
        """List the windows that need a forward pass: the full-context one, and those outside it."""
        first = max(self.evaluation[0], self.full_context, key=len)
        return [first, *self.evaluation[len(self._starts_in_full_context()) :]]

    @property
    def evaluation_starts(self) -> list[int]:
        """Give each evaluation window's first row among the tokens of `windows_to_run`."""
        return [*self._starts_in_full_context(), *accumulate(map(len, self.windows_to_run[:-1]))]

    def _starts_in_full_context(self) -> list[int]:
        """Find the first windows in the full-context one, so that its pass scores them too.

        They are at most half of all. Any but the first may begin with a BOS token that it lacks.
        """
        starts = [0]
        for before, window in pairwise(self.evaluation[: len(self.evaluation) // 2]):
            end = starts[-1] + len(before)
            found = [
                at
                for at in (end, end - 1)
                if self.full_context[at + 1 : at + len(window)] == window[1:]
            ]
            if not found:
                break
            starts.append(found[0])
        return starts

    def later_before(self, has_table: bool) -> str:
        """Give what an app sends before a later turn's text.

        Genie closes its answer with a stop token, except before a text query to a table.
        """
        assert self.later_turn
        return self.closing * has_table + self.later_turn.before

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_bytes(TypeAdapter(Texts).dump_json(self))

    @classmethod
    def load(cls, folder: Path) -> "Texts":
        return TypeAdapter(cls).validate_json((folder / _FILE).read_bytes())
