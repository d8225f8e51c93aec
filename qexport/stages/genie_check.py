"""Have Genie itself read the config that `target.genie` makes, before any long work."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qexport.cache.store import Entry
from qexport.config.schema import Sampler
from qexport.errors import InputError
from qexport.execution.events import Meter
from qexport.execution.session import Session
from qexport.execution.task import FileDigest, Task
from qexport.genie.config import TABLE_FILE, dialog_config, lora_settings, merged, table_settings
from qexport.plan.planner import Plan
from qexport.qnn.backends import local


@dataclass(frozen=True, kw_only=True)
class GenieConfigTask(Task[None]):
    stage = "plan"
    packages = ("onnxruntime-qnn",)
    native: bool = True

    dialog: dict[str, Any]

    def depends_on(self, digest: FileDigest) -> object:
        return self.dialog

    def items(self) -> dict[str, int]:
        return {}

    def build(self, folder: Path, meter: Meter) -> None:
        from qexport.genie.dialog import RefusedConfig, parse_config

        try:
            parse_config({"dialog": self.dialog})
        except RefusedConfig as error:
            raise InputError(
                f"target.genie: Genie refuses the config that it makes: {error.reason}. Use "
                "Genie's names and types; chat.sampler sets the usual sampling."
            ) from None
        (folder / "accepted").touch()

    def result(self, entry: Entry) -> None:
        pass


def check_genie_config(session: Session, plan: Plan) -> None:
    """Have Genie parse the bundle's config.

    What only the finished run knows, such as the stop tokens, is given any value of its type.
    """
    if not (changes := plan.config.target.genie):
        return
    if not local.runs_here():
        session.warn("target.genie is not checked, since Genie does not run on this host.")
        return
    target = plan.targets[0]
    binaries, sampler = [binary.name for binary in target.decoder_binaries], Sampler().model_dump()
    dialog = dialog_config(plan.spec, plan.variants, [0], binaries, sampler, target.soc.platform)
    if plan.switchable:
        dialog = merged(dialog, lora_settings(list(plan.switchable)))
    if plan.has_table:
        dialog["embedding"] = table_settings(
            TABLE_FILE, plan.spec.hidden_size, 16, {"scale": 1.0, "offset": 0}
        )
    session.ensure(GenieConfigTask(dialog=merged(dialog, changes)))
