"""qexport init"""

import os
import re
import shlex
from dataclasses import replace
from pathlib import Path

from qexport.checkpoint.adapter import read_adapter
from qexport.checkpoint.pruned import with_stored_widths
from qexport.checkpoint.quantized.four_bit import stored_grid
from qexport.checkpoint.sentence_transformers import is_embedder, read_settings
from qexport.checkpoint.source import (
    Repository,
    fetch_adapter,
    fetch_text,
    locate,
    read_config,
    stored_headers,
)
from qexport.checkpoint.text_files import TextFiles
from qexport.cli.destinations import unclaimed_output
from qexport.cli.output import print_line, print_note
from qexport.config.editor import Starter
from qexport.config.loader import HUB_ID
from qexport.config.presets import PRESETS
from qexport.config.schema import known_soc
from qexport.config.section import not_one_of
from qexport.errors import InputError
from qexport.files import write_text
from qexport.model.reading import read_spec
from qexport.model.vision import VISION_ENCODERS, has_vision_encoder
from qexport.plan.embedder import read_body


def init(
    model: str,
    adapter: str | None,
    socs: list[str],
    preset: str | None,
    output: Path | None,
    force: bool,
) -> None:
    if preset is not None and (preset := preset.lower()) not in PRESETS:
        raise InputError(f"--preset: {not_one_of(preset, PRESETS)}")
    try:
        socs = list(dict.fromkeys(known_soc(name) for given in socs for name in given.split(",")))
    except ValueError as error:
        raise InputError(f"--soc: {error}") from None
    model, adapter = _folder_or_id(model), adapter and _folder_or_id(adapter)
    name = re.sub(r"[^\w.-]+", "-", Path(adapter or model).name).strip("-.").lower() or "model"
    file = (output or Path(f"{name}.yaml")).expanduser()
    if file.exists() and not force:
        raise InputError(f"{file} exists. Choose another name with --output, or add --force.")

    bundle = unclaimed_output(Path("out", name), file)
    choices = Starter(model, adapter, socs, preset or "w8a16", str(bundle))
    try:
        repository = locate(model, "MODEL")
    except InputError as error:
        if os.path.isabs(model):
            raise
        print_note("Warning", f"The model was not checked. {error}", "bold yellow")
    else:
        choices = _fitted(choices, repository)
        if not (preset or adapter or choices.embeds):
            config = read_config(repository)
            grid = stored_grid(stored_headers(repository), read_spec(config), config)
            choices = replace(choices, preset=grid.preset) if grid.modules else choices
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, choices.render())
    print_line(f"Wrote {file}. Next: qexport run {shlex.quote(str(file))}")


def _folder_or_id(name: str) -> str:
    folder = os.path.abspath(os.path.expanduser(name))
    return folder if os.path.exists(folder) or not HUB_ID.fullmatch(name) else name


def _fitted(choices: Starter, repository: Repository) -> Starter:
    if is_embedder(repository):
        if choices.adapter:
            raise InputError("--adapter does not apply to an embedding model. Merge it in first.")
        read_settings(repository, read_body(repository).hidden_size)
        return replace(choices, embeds=True)
    spec = read_spec(config := read_config(repository))
    if text_alone := has_vision_encoder(config) and config["model_type"] not in VISION_ENCODERS:
        warning = "The model's image encoder is not supported, so the config leaves it out."
        print_note("Warning", warning, "bold yellow")
    # A picture can take most of 4,096 tokens.
    context = 4096 if has_vision_encoder(config) and not text_alone else choices.context
    if choices.adapter:
        spec = with_stored_widths(spec, stored_headers(repository))
    adapter = read_adapter(fetch_adapter(choices.adapter), spec).folder if choices.adapter else None
    fetch_text(repository)
    return replace(
        choices,
        context=min(context, *spec.context_limits.values()),
        text_alone=text_alone,
        samples=bool(TextFiles(repository.folder, adapter).generation_config().get("do_sample")),
    )
