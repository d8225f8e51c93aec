"""qexport chat and qexport generate"""

import contextlib
import select
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qexport.cli.output import print_error, print_line, print_note, stderr
from qexport.cli.progress import show_progress
from qexport.cli.streams import piped_lines, stdout_has_reader
from qexport.commands.conversation import Conversation
from qexport.commands.model_source import open_model_source
from qexport.commands.runtimes import Form, open_runtime
from qexport.errors import InputError
from qexport.execution.session import Options
from qexport.report.markdown import printable
from qexport.text.pictures import NO_PICTURES, open_picture

_PASTE_GAP_S = 0.05


class _ReaderGone(BaseException):
    """Standard output is a closed pipe. It is no Exception, since it is no failure to report."""


@dataclass(frozen=True)
class ChatCommand:
    path: Path
    overrides: Sequence[str]
    options: Options
    form: Form
    max_tokens: int
    adapter: str | None
    system: str | None = None
    images: Sequence[Path] = ()  # which go with the first question

    def answer(self, questions: Iterable[str], typed: bool = False) -> None:
        model_source = open_model_source(self.path, self.overrides)
        if self.images and not model_source.takes_pictures():
            raise InputError(f"--image: {NO_PICTURES}")
        for image in self.images:  # before any long work
            open_picture(image)
        with contextlib.suppress(_ReaderGone), contextlib.ExitStack() as stack:
            with show_progress() as listener:
                options = replace(self.options, listener=listener)
                runtime = stack.enter_context(
                    open_runtime(model_source, options, self.form, self.adapter)
                )
            system = (
                [] if self.system is None else [{"role": "system", "content": _text(self.system)}]
            )
            conversation = Conversation(runtime, self.max_tokens, _warn, system)
            unseen = self.images
            for question in questions:
                try:
                    conversation.reply(_text(question), _show, unseen)
                    unseen = ()
                except InputError as error:
                    if not typed:
                        raise
                    print_error(error)  # the chat so far is kept
                _show("\n")


def generate(talk: ChatCommand, prompt: str) -> None:
    if not prompt.strip():
        raise InputError("The prompt is empty. Give it in quotes, after the config.")
    talk.answer([prompt])


def chat(talk: ChatCommand) -> None:
    typed = bool(sys.stdin and sys.stdin.isatty())
    talk.answer(filter(None, map(str.strip, _typed() if typed else piped_lines())), typed)


def _typed() -> Iterator[str]:
    """Yield each turn. Lines that were pasted, and so arrive together, are one turn."""
    import readline  # gives `input` line editing and history

    readline.parse_and_bind("set enable-bracketed-paste on")  # a paste then waits for Enter
    print_line("Type or paste a message. Ctrl-D ends the chat.", "dim", stderr)
    lines: list[str] = []
    with contextlib.suppress(EOFError):
        while True:
            lines.append(input("> " if sys.stdout.isatty() and not lines else ""))
            if not select.select([sys.stdin], [], [], _PASTE_GAP_S)[0]:
                yield "\n".join(lines)
                lines.clear()
    print()
    yield "\n".join(lines)


def _text(argument: str) -> str:
    return argument.encode(errors="replace").decode()


def _show(text: str) -> None:
    print(printable(text), end="", flush=True)
    if not stdout_has_reader():
        raise _ReaderGone


def _warn(text: str) -> None:
    print_note("Warning", text, "bold yellow")
