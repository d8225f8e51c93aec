"""qexport init"""

import os
import re
import shlex
from pathlib import Path

from qexport.cli.output import print_line, print_note
from qexport.config.editor import starter
from qexport.config.loader import HUB_ID
from qexport.config.presets import PRESETS
from qexport.config.schema import known_soc, not_one_of
from qexport.errors import InputError
from qexport.files import write_text
from qexport.model.source import locate, read_config
from qexport.model.spec import read_spec

_CONTEXT = 1024


def init(model: str, soc: str, preset: str, output: Path | None, force: bool) -> None:
    if (preset := preset.lower()) not in PRESETS:
        raise InputError(f"--preset: {not_one_of(preset, PRESETS)}")
    try:
        soc = known_soc(soc)
    except ValueError as error:
        raise InputError(f"--soc: {error}") from None
    folder = os.path.abspath(os.path.expanduser(model))
    if os.path.exists(folder) or not HUB_ID.fullmatch(model):
        model = folder
    name = re.sub(r"[^\w.-]+", "-", Path(model).name).strip("-.").lower() or "model"
    file = (output or Path(f"{name}.yaml")).expanduser()
    if file.exists() and not force:
        raise InputError(f"{file} exists. Choose another name with --output, or add --force.")

    context, kv_bits = _CONTEXT, 8
    try:
        repository = locate(model, "MODEL")
    except InputError as error:
        if model == folder:
            raise
        print_note("Warning", f"The model was not checked. {error}", "bold yellow")
    else:
        spec = read_spec(read_config(repository))
        context, kv_bits = min(_CONTEXT, *spec.context_limits.values()), spec.family.kv_bits
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, starter(model, soc, preset, context, kv_bits, f"out/{name}"))
    print_line(f"Wrote {file}. Next: qexport run {shlex.quote(str(file))}")
