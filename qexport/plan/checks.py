"""Finds what cannot work, before any weights are read. Each fault names a key and a fix."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path

from qexport import units
from qexport.bundle.reports import read_report
from qexport.checkpoint.folder import (
    refuse_merging_twice,
    refuse_rival_models,
    refuse_stray_adapters,
)
from qexport.checkpoint.layout import check_checkpoint
from qexport.checkpoint.quantized.formats import refuse_foreign_formats
from qexport.checkpoint.side_files import could_differ
from qexport.checkpoint.source import Repository, has_weights, model_shards, read_config
from qexport.checkpoint.stale_config import refuse_stale_config
from qexport.checkpoint.tensors import StoredTensor
from qexport.config.presets import PRESETS
from qexport.config.rules import Module, linear_modules, unmatched_rules, vision_modules
from qexport.config.schema import Config
from qexport.config.section import nearest
from qexport.data.sources import data_files
from qexport.errors import InputError
from qexport.genie.config import FIXED_KEYS, NO_GRAMMAR, touches
from qexport.genie.interface import Split
from qexport.host import PARENT_MEMORY
from qexport.model.spec import HEAD, ModelSpec
from qexport.plan.encoders import Encoder
from qexport.plan.estimates import load_memory
from qexport.plan.splits import Splitter
from qexport.qnn import socs
from qexport.qnn.backends import BACKENDS, local
from qexport.qnn.socs import Soc
from qexport.text.grammar import read_grammar
from qexport.text.tools import read_tools

_FOR_EMBEDDERS = (
    *("model.query_prefix", "model.passage_prefix"),
    *("evaluation.min_cosine", "evaluation.min_top_ten"),
)
# The keys that reach the other tensors that `explain` names, by the last part of their names.
_NOT_WEIGHTS = {
    **dict.fromkeys(("key_cache", "value_cache"), "quantizer.kv_cache.bits"),
    **dict.fromkeys(
        ("residual", "scores", "activations", "input", "output"), "quantizer.activations"
    ),
    "embed_tokens": "quantizer.embedding.bits",
}


def recipe_faults(config: Config, spec: ModelSpec) -> Iterator[str]:
    recipe = config.quantizer
    modules = linear_modules(spec, recipe)
    for position in unmatched_rules(spec, recipe):
        glob = recipe.rules[position].match
        yield (
            f"quantizer.rules[{position}].match: {glob!r} matches no module. "
            f"{_naming_advice(glob, spec)}"
        )
    yield from format_faults([*modules.values(), *vision_modules(spec, recipe).values()])
    decoder = [module for name, module in modules.items() if name != HEAD]
    mean = sum(m.format.bits * m.size for m in decoder) / sum(m.size for m in decoder)
    if recipe.average_bits and recipe.average_bits < mean - 1e-9:
        yield (
            f"quantizer.average_bits: the weights and rules already average {mean:.2f} bits. "
            f"Use at least {math.ceil(mean * 100) / 100}, or quantizer.preset: w4a16-block."
        )


def format_faults(every: Sequence[Module]) -> Iterator[str]:
    """Refuse a format that a linear's shape does not allow."""
    common_inputs: dict[tuple[int, ...], int] = {}  # what divides the inputs of a rule's modules
    for module in every:
        common_inputs[module.rules] = math.gcd(common_inputs.get(module.rules, 0), module.shape[1])
    reported = set()
    for module in every:
        columns, block_size = module.shape[1], module.format.block_size
        owner = f"quantizer.rules[{module.rules[-1]}]" if module.rules else "quantizer"
        if block_size and columns % block_size and (owner, columns) not in reported:
            reported.add((owner, columns))
            common = common_inputs[module.rules]
            legal = [size for size in range(16, common + 1, 16) if common % size == 0]
            closest = min((abs(size - block_size), size) for size in legal)[1] if legal else "null"
            yield (
                f"{owner}.weights.block_size: {block_size} does not divide the {columns} inputs of "
                f"{module.name}. Use {closest}."
            )
        if module.format.bits == 4 and columns % 2 and (owner, columns) not in reported:
            reported.add((owner, columns))
            yield f"{owner}.weights.bits: {module.name} has an odd number of inputs. Use 8."


def _naming_advice(glob: str, spec: ModelSpec) -> str:
    if key := _NOT_WEIGHTS.get(glob.removesuffix(".weight").rpartition(".")[2].strip("*")):
        return f"A rule sets the format of a linear's weights. For that tensor, set {key}."
    first_layers: dict[str, int] = {}
    for layer, kind in enumerate(spec.layer_kinds):
        first_layers |= {name: layer for name in kind.linears if name not in first_layers}
    linear = nearest(glob.rpartition(".")[2].strip("*"), [*first_layers, HEAD])
    shown = linear or next(iter(first_layers))
    example = HEAD if shown == HEAD else spec.module_name(first_layers[shown], shown)
    endings = "" if linear else f" They end in {', '.join(first_layers)} or {HEAD}."
    return (
        f"Names look like {example}, the layers are 0 to {spec.num_hidden_layers - 1}, and * "
        f"stands for any part.{endings}"
    )


def length_faults(config: Config, spec: ModelSpec) -> Iterator[str]:
    target = config.target
    shortest, longest = target.context_lengths[0], target.context_lengths[-1]
    if target.prefill_length >= shortest:
        yield (
            f"target.prefill_length: {target.prefill_length} must be less than "
            f"target.context_length, {shortest}. Use {max(shortest // 2, 1)}."
        )
    for reason, limit in spec.context_limits.items():
        if longest > limit:
            yield f"target.context_length: {longest} is longer than {reason}. Use at most {limit}."


def data_faults(config: Config) -> Iterator[str]:
    for key, data in config.data_sources().items():
        try:
            data_files(data.data, key, data.split)
        except InputError as error:
            yield str(error)


def sign_off_faults(config: Config) -> Iterator[str]:
    evaluation, template = config.evaluation, config.chat.template
    if template and not Path(template).is_file():
        yield f"chat.template: {template} is not a file. Give the path of a Jinja file."
    try:
        if config.chat.tools:
            read_tools(Path(config.chat.tools))
        if grammar := config.chat.grammar:
            read_grammar(grammar.json_schema, grammar.regex)
    except InputError as error:
        yield str(error)
    for key in ("max_lost", "min_correct"):
        if getattr(evaluation, key) is not None and not evaluation.prompts:
            yield f"evaluation.{key}: there are no answers to count. Set evaluation.prompts too."
    if evaluation.baseline:
        try:
            read_report(Path(evaluation.baseline))
        except InputError as error:
            yield f"evaluation.baseline: {error}"
        if not evaluation.tokens and not evaluation.prompts:
            yield "evaluation.baseline: this run scores nothing. Raise evaluation.tokens above 0."


def genie_faults(config: Config) -> Iterator[str]:
    if fixed := [key for key in FIXED_KEYS if touches(config.target.genie, key)]:
        yield (
            f"target.genie changes {', '.join(fixed)}, which must agree with the compiled model. "
            "Remove that; target.context_length and chat.stop_tokens set the length and the stops."
        )


def state_faults(config: Config, spec: ModelSpec) -> Iterator[str]:
    if spec.has_state and config.target.genie.get("stop-sequence"):
        yield (
            "target.genie.stop-sequence: Genie takes a stop sequence out of the KV cache, but "
            f"leaves it in a {spec.model_type} model's states, and the next turn would be wrong. "
            "Remove it, and use chat.stop_tokens."
        )


def table_faults(config: Config, spec: ModelSpec) -> Iterator[str]:
    """Refuse what does not go with the tables that a model must have."""
    if not (spec.token_input_size or spec.vision):
        return
    if config.target.embedding == "graph" and "embedding" in config.target.model_fields_set:
        need = "takes a picture's features" if spec.vision else "looks up per-layer embeddings"
        yield (
            f"target.embedding: Genie {need} only beside an embedding that is a table. Use table, "
            "or remove the key."
        )
    if config.chat.grammar and spec.token_input_size:
        yield f"chat.grammar: {NO_GRAMMAR}. Remove it."
    most = min(spec.hidden_size, spec.token_table_width or spec.hidden_size)
    if config.target.prefill_length > most:
        yield f"target.prefill_length: Genie cannot load this model's table. Use at most {most}."


def model_faults(
    config: Config, repository: Repository, spec: ModelSpec, headers: Mapping[str, StoredTensor]
) -> Iterator[str]:
    """Check the folder. Until it is downloaded, a Hub model has only its listing and headers."""
    model, is_here = config.model, has_weights(repository)
    try:
        if not is_here:
            refuse_foreign_formats(headers)
        if not model.adapter:
            names = repository.listing()
            # Whoever names switchable adapters has seen the subfolders, and chosen among them.
            refuse_stray_adapters(n for n in names if len(n.parts) == 1 or not model.adapters)
        elif model.adapter == model.id:
            refuse_merging_twice(repository.listing())
        if is_here:
            check_weights(repository, spec)
    except InputError as error:
        yield str(error)


def check_weights(repository: Repository, spec: ModelSpec) -> None:
    shards = model_shards(repository, spec)
    refuse_rival_models(repository.folder, shards, lambda file: could_differ(file, shards, spec))
    refuse_stale_config(read_config(repository), spec, shards)
    check_checkpoint(spec, shards)


def size_faults(
    config: Config, splitter: Splitter, splits: list[Split], quantize_memory: int
) -> Iterator[str]:
    most, asked = len(splitter.blocks), config.target.splits
    finest, enough = splitter.cut(most), splitter.fewest()
    needed = max(quantize_memory, *map(splitter.compile_memory, finest))
    if asked != "auto" and asked > most:
        yield (
            f"target.splits: {asked} is more than the model's {len(splitter.spec.layers)} layers, "
            f"head and any compiled embedding. Use at most {most}, or auto."
        )
    if not splitter.fits_a_binary(finest):
        yield (
            "quantizer.embedding.bits: the embedding or another single block is over the 2 GiB "
            "that a binary can hold. Use 8 or target.embedding: table, and 4-bit weights."
        )
    elif not splitter.fits_a_binary(splits):
        yield (
            f"target.splits: with {asked}, a binary would be "
            f"{units.size(max(map(splitter.binary_bytes, splits)))}, too near or over the cap of "
            f"2 GiB. Use {f'{len(enough)} or ' if enough else ''}auto."
        )
    elif enough and not splitter.fits(splits):
        yield (
            f"target.splits: with {asked}, one compile needs more memory than the budget of "
            f"{units.size(splitter.memory + PARENT_MEMORY)}. Use {len(enough)} or auto."
        )
    if (reading := load_memory(splitter.spec, config)) > splitter.memory:
        yield (
            f"--max-memory: this much text needs {units.size(reading + PARENT_MEMORY)} as tokens, "
            f"and the budget is {units.size(splitter.memory + PARENT_MEMORY)}. Allow more, or "
            "lower calibration.tokens or evaluation.tokens."
        )
    if needed > splitter.memory:
        yield (
            f"--max-memory: this export needs {units.size(needed + PARENT_MEMORY)}, and the budget "
            f"is {units.size(splitter.memory + PARENT_MEMORY)}. Allow more, or use "
            "target.embedding: table, quantizer.rounding: nearest or a shorter context."
        )


def split_warnings(config: Config, splitter: Splitter, splits: list[Split]) -> Iterator[str]:
    if config.target.splits == "auto" and (fewer := splitter.memory_for_fewer(splits)):
        count, gigabytes = fewer[0], math.ceil((fewer[1] + PARENT_MEMORY) / (1 << 30))
        yield (
            f"The memory budget forces {len(splits)} splits, and the device pays for each on every "
            f"token. With {gigabytes} GiB (--max-memory {gigabytes}GiB) there would be {count}."
        )


def embedder_key_faults(config: Config) -> Iterator[str]:
    for key in _FOR_EMBEDDERS:
        if attrgetter(key)(config) is not None:
            yield (
                f"{key} is for embedding models, and model.id has no modules.json of "
                "sentence-transformers. Remove it."
            )


def host_faults(config: Config) -> Iterator[str]:
    target, backend = config.target, BACKENDS[config.target.backend]
    if problem := backend.host_problem():
        yield f"target.backend: {problem}"
    elif target.verify_in_genie and not local.runs_here():
        yield "target.verify_in_genie: Genie runs on x86-64 Linux only. Turn this off here."
    yield from backend.qairt_faults(target.qairt)


def chip_faults(config: Config, needs_float16: str | None, soc: Soc) -> Iterator[str]:
    """`needs_float16` names what the model computes in float16, if anything."""
    recipe, chip = config.quantizer, f"{soc.id} is v{soc.htp_arch}"
    listed = next((known for known in socs.SOCS if known.soc_model == soc.soc_model), soc)
    if listed.htp_arch != soc.htp_arch:
        yield socs.wrong_arch(soc, listed.htp_arch)
        return
    if soc.htp_arch < socs.BLOCK_WEIGHTS_ARCH:
        owners = ["quantizer", *(f"quantizer.rules[{n}]" for n in range(len(recipe.rules)))]
        for owner, form in zip(owners, recipe.formats, strict=True):
            if form.block_size:
                yield (
                    f"{owner}.weights.block_size: block weights need HTP v69, and {chip}. "
                    "Use null, or quantizer.preset: w4a16."
                )
    if soc.htp_arch < socs.WIDE_MATMUL_ARCH and recipe.kv_cache.bits == 16:
        yield f"quantizer.kv_cache.bits: a 16-bit cache needs HTP v73, and {chip}. Use 8."
    has_wide_weights = 16 in (recipe.head.bits, *(form.bits for form in recipe.formats))
    if soc.htp_arch < socs.WIDE_MATMUL_ARCH and has_wide_weights:
        yield f"quantizer: 16-bit weights need HTP v73, and {chip}. Use 8."
    if soc.htp_arch < socs.WIDE_MATMUL_ARCH and config.model.adapters:
        yield f"model.adapters: switching needs HTP v73, and {chip}. Merge one with model.adapter."
    if needs_float16 and soc.soc_model in socs.WITHOUT_FLOAT16:
        yield (
            f"target.soc: {soc.id} has no float16, in which {needs_float16}. "
            "Choose another chip, or another model."
        )
    for key in ("verify_in_genie", "speculation"):
        if not soc.has_genie and getattr(config.target, key):
            yield f"target.{key}: Genie does not support {soc.id}. Turn this off."
    has = getattr(socs.find_soc(soc.id), "vtcm_mb", None)
    if has and soc.vtcm_mb and soc.vtcm_mb > has:
        yield (
            f"target.vtcm_mb: {soc.id} has {has} MB, and a binary that asks for more compiles but "
            f"does not load. Use at most {has}, or describe the chip in target.soc under a new id."
        )
    yield from BACKENDS[config.target.backend].chip_faults(soc)


def model_warnings(config: Config, spec: ModelSpec) -> Iterator[str]:
    if spec.multimodal_type and config.model.vision and not spec.vision:
        yield (
            f"model.id is a multimodal model ({spec.multimodal_type}). Only its text model "
            f"({spec.model_type}) is exported, so the bundle takes no images or audio."
        )


def table_warnings(config: Config, spec: ModelSpec) -> Iterator[str]:
    """Genie takes the longest axis of `inputs_embeds` for the hidden size."""
    if config.target.embedding == "table" and config.target.prefill_length > spec.hidden_size:
        yield (
            "target.embedding: Genie cannot load a table when target.prefill_length is over the "
            f"hidden size, so the embedding stays in the graphs. Use at most {spec.hidden_size}."
        )


def encoder_faults(encoders: Iterable[Encoder], memory: int) -> Iterator[str]:
    for encoder in encoders:
        needed = max(encoder.quantize_memory, encoder.compile_memory) + PARENT_MEMORY
        if needed > memory:
            yield f"--max-memory: the {encoder.label} needs {units.size(needed)}. Allow more."


def warnings(config: Config, chips: list[Soc], keeps_grid: bool) -> Iterator[str]:
    recipe, target = config.quantizer, config.target
    preset, weights = PRESETS[recipe.preset], recipe.weights
    contradictions = {
        f"weights.bits: {weights.bits}": weights.bits != preset.bits,
        f"weights.block_size: {weights.block_size or 'null'}": (
            weights.bits == preset.bits and bool(weights.block_size) != bool(preset.block_size)
        ),
        "rounding: nearest": (
            preset.bits == weights.bits == 4 and recipe.rounding == "nearest" and not keeps_grid
        ),
    }
    for key, contradicts in contradictions.items():
        if contradicts:
            yield f"quantizer.{key} contradicts the preset {recipe.preset}, and overrides it."
    for soc in chips:
        if not soc.has_genie:
            yield (
                f"target.soc: Genie does not support {soc.id} (HTP v{soc.htp_arch}, older than "
                "v73). It gets unshared binaries, to be run with your own QNN code."
            )
    if target.verify and not BACKENDS[target.backend].RUNS_HERE:
        yield (
            f"target.verify: the binaries of the backend {target.backend} cannot be run on this "
            "host, so they go unverified."
        )
