"""Runs a bundle's acceptance test with the SDK's `genie-t2t-run`, and reads what it prints."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, Literal

from tokenizers import Tokenizer

from qexport.bundle.manifest import ANSWER_FILE, LONG_ANSWER_FILE, LONG_PROMPT_FILE, PROMPT_FILE
from qexport.bundle.platforms import ON_PHONE, posix_command
from qexport.commands.deploy.adb import Phone
from qexport.errors import CompilerError
from qexport.files import read_json_object
from qexport.genie.config import GENIE_CONFIG, TOKENIZER_FILE, merged

TEST_CONFIG, _PROFILE = "acceptance_config.json", "acceptance_profile.json"
_TESTS = {
    "sample_answer": (PROMPT_FILE, ANSWER_FILE),
    "long_answer": (LONG_PROMPT_FILE, LONG_ANSWER_FILE),
}
_MOST_TOKENS = 64
_SHOWN_CHARACTERS = 1200

Verdict = Literal["right", "near tie", "wrong"]

# What the runtime prints, and its cause and fix. The first that matches is given.
_FAILURES = {
    r"CANNOT LINK|dlopen failed|library .* not found": (
        "A library is missing. Copy all of the SDK's lib/aarch64-android/ to " + ON_PHONE
    ),
    r"Unable to find a valid interface": (
        "The libraries are from different SDKs. Remove " + ON_PHONE + ", and deploy again"
    ),
    r"(?i:err\w*)\W+(code\W+)?5005\b": (
        "The phone grants less VTCM than the bundle was compiled for. Lower target.vtcm_mb"
    ),
    r"(?i:err\w*)\W+(code\W+)?5000\b": (
        "The runtime refuses the binaries, as it does those of a newer compiler or for another "
        "chip. Compare `qexport inspect` with the SDK's version and the phone's chip"
    ),
    r"(?i:err\w*)\W+(code\W+)?100[27]\b|Killed": (
        "The phone ran out of memory. Close other apps, or use 4-bit weights or a shorter context"
    ),
}


@dataclass(frozen=True)
class Expected:
    text: str
    certain: str  # its start, up to where a sound device may choose another token
    is_whole: bool
    stop_tokens: Sequence[str] = ()  # of which Genie prints one, under a grammar
    prompt_file: str = PROMPT_FILE


def expected_answers(bundle: Path, manifest: Mapping[str, Any]) -> list[Expected]:
    """Read the answers to the sample prompt and, if the bundle has one, to the long prompt."""
    ids = read_json_object(bundle / GENIE_CONFIG)["dialog"]["context"]["eos-token"]
    tokenizer = Tokenizer.from_file(str(bundle / TOKENIZER_FILE))
    stops = [tokenizer.decode([n], False) for n in ids] if isinstance(ids, list) else []
    found = []
    for key, (prompt_file, answer_file) in _TESTS.items():
        if answer := manifest[key]:
            text = (bundle / answer_file).read_bytes().decode(errors="replace")
            certain = text if answer["certain"] is None else answer["certain"]
            found.append(Expected(text, certain, answer["is_whole"], stops, prompt_file))
    return found


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    answer: str
    expected: str
    prompt_tokens: int
    first_token_ms: float
    answer_tokens: int
    tokens_per_s: float


def greedy_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Make the bundle's config give the likeliest answer, and only its start."""
    sampler = {"temp": 0, "top-k": 1, "top-p": 1}
    return merged(config, {"dialog": {"sampler": sampler, "max-num-tokens": _MOST_TOKENS}})


def judge(answer: str, wanted: Expected) -> Verdict:
    answer, expected, certain = answer.strip(), wanted.text.strip(), wanted.certain.strip()
    if answer == expected or (not wanted.is_whole and answer.startswith(expected)):
        return "right"
    return "near tie" if answer and certain != expected and answer.startswith(certain) else "wrong"


def run_test(phone: Phone, wanted: Expected) -> Outcome:
    # The program refuses to replace a profile.
    files = f"-c {TEST_CONFIG} --prompt_file {wanted.prompt_file}"
    command = posix_command(f"{files} --profile {_PROFILE}")
    printed = phone.shell(f"cd {ON_PHONE} && rm -f {_PROFILE} && {command}")
    if not (found := re.search(r"\[BEGIN\]: ?(.*)\[END\]", printed, re.DOTALL)):
        causes = (cause for words, cause in _FAILURES.items() if re.search(words, printed))
        cause = next(causes, "`adb logcat` may say why")
        raise CompilerError(
            f"Genie gave no answer on the phone. {cause}. It printed:\n"
            + printed[-_SHOWN_CHARACTERS:].strip()
        )
    answer = reduce(str.removesuffix, wanted.stop_tokens, found[1])
    query = _query_profile(phone, answer)
    return Outcome(
        judge(answer, wanted),
        answer,
        wanted.text,
        query["num-prompt-tokens"]["value"],
        query["time-to-first-token"]["value"] / 1e3,
        query["num-generated-tokens"]["value"],
        query["token-generation-rate"]["value"],
    )


def _query_profile(phone: Phone, answer: str) -> Any:
    text = phone.shell(f"cat {ON_PHONE}/{_PROFILE}")
    try:
        events = (event for part in json.loads(text)["components"] for event in part["events"])
        return next(event for event in events if "time-to-first-token" in event)
    except (ValueError, KeyError, StopIteration):
        raise CompilerError(
            f"Genie answered {answer!r} on the phone, but its profile has no times. `adb logcat` "
            f"may say why. The profile is:\n{text[:_SHOWN_CHARACTERS].strip()}"
        ) from None
