"""Gather the files that Genie runs, and those from which an app writes its prompts."""

import json
from collections.abc import Sequence

from qexport.bundle.contents import CachedFile, Content
from qexport.bundle.manifest import (
    FIRST_TURN_FILE,
    LATER_TURN_FILE,
    PLACEHOLDER,
    PROMPT_FILE,
    PROMPT_LIMIT_FILE,
    STOP_TOKENS_FILE,
    SYSTEM_PROMPT_FILE,
    TEMPLATE_FILE,
    TOKENIZER_SETTINGS_FILE,
)
from qexport.config.sampling import resolve_sampler
from qexport.execution.session import Session
from qexport.genie.config import (
    BACKEND_CONFIG,
    GENIE_CONFIG,
    TOKENIZER_FILE,
    backend_config,
    dialog_config,
    grammar_settings,
    merged,
)
from qexport.genie.interface import ENCODER_FILE
from qexport.genie.pipeline import node_configs, node_file
from qexport.genie.speculation import PREFIX_FILE, PREFIX_FOLDER, dialog_settings
from qexport.model.tiling import PROCESSOR_FILE
from qexport.plan.planner import ChipPlan, Plan
from qexport.stages.compile import Compiled
from qexport.stages.load import Loaded
from qexport.stages.quantize import Quantized
from qexport.stages.side_weights import side_weights
from qexport.text.grammar import GRAMMAR_FILES
from qexport.text.tools import TOOLS_FILE


def runtime_files(
    session: Session,
    plan: Plan,
    loaded: Loaded,
    model: Quantized,
    target: ChipPlan,
    binaries: Sequence[Compiled],
) -> dict[str, Content]:
    config, soc, beside = plan.config, target.soc, side_weights(session, plan, model)
    dialog = dialog_config(
        plan.spec,
        plan.variants,
        loaded.texts.stop_tokens,
        [binary.name for binary in binaries if binary.name != ENCODER_FILE],
        resolve_sampler(config.chat, plan.text_files.generation_config()).model_dump(),
        soc.platform,
    )
    if grammar := loaded.texts.grammar:
        dialog = merged(dialog, grammar_settings(grammar.kind, grammar.file_name))
    if plan.tree and model.forecast:
        dialog = merged(dialog, dialog_settings(plan.tree))
        prefix = CachedFile(
            model.forecast.path / PREFIX_FILE, model.forecast.checksums()[PREFIX_FILE]
        )
        beside.files[f"{PREFIX_FOLDER}/{PREFIX_FILE}"] = prefix
    dialog = {"dialog": merged(merged(dialog, beside.settings), config.target.genie)}
    if not plan.runs_in_genie:  # Genie then refuses the file, which earlier GenieX releases read
        del dialog["dialog"]["version"]
    backend = backend_config(soc.soc_model, soc.htp_arch, target.weight_sharing)
    stored = loaded.entry.checksums()
    shipped = (TOKENIZER_FILE, TOKENIZER_SETTINGS_FILE, TEMPLATE_FILE, TOOLS_FILE)
    text_files = [name for name in (*shipped, *GRAMMAR_FILES.values()) if name in stored]
    texts = loaded.texts
    prompts = {FIRST_TURN_FILE: texts.first_turn.before + PLACEHOLDER + texts.first_turn.after}
    if texts.later_turn:
        before = texts.later_before(plan.has_table)
        prompts[LATER_TURN_FILE] = before + PLACEHOLDER + texts.later_turn.after
    # Under a grammar, Genie prints the token that it stops at.
    prompts[STOP_TOKENS_FILE] = "\n".join(texts.stop_texts) + "\n"
    prompts[PROMPT_LIMIT_FILE] = f"{config.target.longest_prompt}\n"
    if config.chat.system_prompt:
        prompts[SYSTEM_PROMPT_FILE] = config.chat.system_prompt
    if tiling := plan.spec.tiling:
        nodes = node_configs(dialog["dialog"], tiling) if plan.runs_in_genie else {}
        configs = {node_file(kind): node for kind, node in nodes.items()}
        configs[PROCESSOR_FILE] = dict(tiling.settings)
        prompts |= {name: json.dumps(content, indent=2) for name, content in configs.items()}
    return {
        **{binary.name: CachedFile(binary.file, binary.checksum) for binary in binaries},
        **beside.files,
        GENIE_CONFIG: json.dumps(dialog, indent=2).encode(),
        BACKEND_CONFIG: json.dumps(backend, indent=2).encode(),
        **{name: CachedFile(loaded.entry.path / name, stored[name]) for name in text_files},
        **{name: text.encode() for name, text in prompts.items()},
        PROMPT_FILE: texts.sample_prompt.encode(),
    }
