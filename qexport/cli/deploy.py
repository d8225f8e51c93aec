"""qexport deploy"""

import json
from dataclasses import asdict
from pathlib import Path

from qexport.bundle.platforms import ON_PHONE
from qexport.cli.output import print_json, print_line, print_note
from qexport.commands.deploy import deployment
from qexport.commands.deploy.adb import Phone
from qexport.errors import QualityError

_VERDICTS = {
    "right": "PASSED: the phone gives the simulation's text.",
    "near tie": "UNDECIDED: the texts part where two tokens nearly tie, or after that. The phone "
    "is sound if its answer reads well.",
}


def deploy(folder: Path, sdk: Path, serial: str | None, as_json: bool) -> None:
    def say(label: str, text: str) -> None:
        print_note(label, text, "yellow" * (label == "Warning"))

    found = deployment.deploy(folder.expanduser(), sdk.expanduser(), Phone(serial), say)
    if as_json:
        print_json(asdict(found))
    else:
        _print(found)
    if any(test.verdict == "wrong" for test in found.tests):
        raise QualityError(
            "The phone's answer is not the simulation's. If `qexport generate` gives the right "
            "one on the host, report this with the phone's chip and the SDK's version."
        )


def _print(found: deployment.Deployment) -> None:
    device, verdicts = found.device, {test.verdict for test in found.tests}
    print_line(
        f"{device.soc} with Android {device.android} ran {found.bundle} in QAIRT {found.qairt}. "
        f"Its files are in {ON_PHONE}, and {len(found.pushed)} of them had to be pushed."
    )
    for test in found.tests:
        print_line(f"\nExpected: {json.dumps(test.expected, ensure_ascii=False)}")
        print_line(f"Answered: {json.dumps(test.answer, ensure_ascii=False)}")
        print_line(
            f"The first token took {test.first_token_ms:,.0f} ms for a prompt of "
            f"{test.prompt_tokens:,} tokens. The answer's {test.answer_tokens} came at "
            f"{test.tokens_per_s:.1f} tokens/s."
        )
    if "wrong" not in verdicts:
        print_line("\n" + _VERDICTS["near tie" if "near tie" in verdicts else "right"], "bold")
