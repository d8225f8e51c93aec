"""What a run would build and what it needs, from the YAML, `config.json` and the adapter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from qexport.bundle.index import index_faults
from qexport.bundle.publish import output_faults
from qexport.cache.watch import Watch
from qexport.checkpoint.adapter import Adapter, read_adapter
from qexport.checkpoint.pruned import with_stored_widths
from qexport.checkpoint.quantized.four_bit import stored_grid
from qexport.checkpoint.sentence_transformers import is_embedder
from qexport.checkpoint.side_files import unused_file_warnings
from qexport.checkpoint.source import (
    ModelFiles,
    Repository,
    adapter_files,
    fetch_adapter,
    fetch_processor,
    locate,
    model_shards,
    read_config,
    stored_headers,
)
from qexport.checkpoint.switchable import about, unchanged_faults, with_room_for
from qexport.checkpoint.text_files import TextFiles
from qexport.config.rules import default_max_kl
from qexport.config.schema import Chip, Config
from qexport.errors import InputError
from qexport.genie.interface import Role, Split, Variant, graph_variants, with_short_caches
from qexport.genie.speculation import Tree
from qexport.host import PARENT_MEMORY
from qexport.model.network import DECODER, BlockKind
from qexport.model.reading import read_spec
from qexport.model.spec import ModelSpec
from qexport.model.tiling import PROCESSOR_FILES
from qexport.model.vision import has_vision_encoder, read_vision_encoder
from qexport.plan import checks, estimates, runtimes
from qexport.plan.contexts import DROPPED, context_lengths_to_compile, needs_newer_runtime
from qexport.plan.encoders import Encoder, plan_encoders
from qexport.plan.estimates import Sizes
from qexport.plan.experts import expert_faults, why_dense
from qexport.plan.speculation import candidate_trees, speculation_faults
from qexport.plan.splits import Splitter
from qexport.plan.stored_grid import grid_warnings, keeps, with_stored_grid
from qexport.plan.vision import vision_faults
from qexport.qairt import FIXES_RESET, is_newer, release
from qexport.qnn.backends import BACKENDS, Backend
from qexport.qnn.socs import SOCS, WIDE_MATMUL_ARCH, Soc, find_soc
from qexport.text.template import NO_TEMPLATE

GENERATES_NO_TEXT = "model.id is an embedding model, which generates no text. Use `qexport embed`."


@dataclass(frozen=True)
class Binary:
    name: str
    split: Split
    variants: tuple[Variant, ...]
    emulated: tuple[Variant, ...]  # those that verification runs whole on the emulator
    bytes: int  # estimates, all four
    compile_memory: int
    compile_seconds: float
    verify_seconds: float

    @property
    def graphs(self) -> dict[str, Variant]:
        return {variant.graph_name(self.split): variant for variant in self.variants}


@dataclass(frozen=True)
class ChipPlan:
    soc: Soc
    output: Path
    weight_sharing: bool
    runtimes: tuple[str, ...]
    binaries: tuple[Binary, ...]
    faults: tuple[str, ...]  # of this chip alone, so the other targets can go on

    @property
    def decoder_binaries(self) -> list[Binary]:
        return [binary for binary in self.binaries if binary.split.network == DECODER]


@dataclass(frozen=True)
class BasePlan:
    """What the plans of all kinds of model have."""

    config: Config  # with the model's defaults filled in
    repository: Repository
    targets: list[ChipPlan]
    faults: list[str]
    warnings: list[str]

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.config.target.backend]

    @property
    def qairt(self) -> str | None:
        """Give the compiler's version."""
        return self.backend.qairt_version(self.config.target.qairt)

    @property
    def all_faults(self) -> list[str]:
        return [*self.faults, *(fault for target in self.targets for fault in target.faults)]


@dataclass(frozen=True)
class Plan(BasePlan):
    """The plan of a model that generates text."""

    base_spec: ModelSpec  # of the checkpoint as it is stored
    adapter: Adapter | None
    switchable: dict[str, Adapter]
    spec: ModelSpec  # with the adapter merged in, and room for the switchable ones
    sizes: Sizes
    splits: list[Split]
    variants: tuple[Variant, ...]
    encoders: dict[str, Encoder]  # by network; theirs are the last of each target's binaries
    asked_runtimes: Sequence[str] | None  # `config` has those that the model allows
    quantize_memory: int
    keeps_grid: bool  # the checkpoint is 4-bit already, and the recipe leaves it so
    # Once speculative decoding is trained and pays: Genie's tree, and each runtime's speed-up.
    tree: Tree | None = None
    speed_ups: Mapping[str, float] = field(default_factory=dict)

    def with_tree(self, tree: Tree | None, speed_ups: Mapping[str, float]) -> "Plan":
        """Give the decode graphs this tree's step length or, with None, a single token."""
        config = self.config.model_copy(deep=True)
        target, length = config.target, tree.step_length if tree else 1
        target.speculation = bool(tree)
        variants = graph_variants(self.spec, target.prefill_length, self.context_lengths, length)
        decoder = self.spec, self.sizes, self.splits, variants, target.verify == "full"
        targets = [
            replace(chip, binaries=_decoder_binaries(*decoder, chip.weight_sharing))
            for chip in self.targets
        ]
        chosen: Any = {"variants": variants, "targets": targets, "speed_ups": speed_ups}
        return replace(self, config=config, tree=tree, **chosen)

    @property
    def graphs(self) -> dict[Split, tuple[Variant, ...]]:
        """Give the splits of every network, each with the variants that it has graphs for."""
        decoder = dict.fromkeys(self.splits, self.variants)
        return decoder | {each.split: (each.variant,) for each in self.encoders.values()}

    @property
    def switches_experts(self) -> bool:
        return self.variants[-1].switches_experts

    @property
    def has_table(self) -> bool:
        """Tell whether the embedding ships as a file that Genie looks up."""
        return self.config.target.embedding == "table"

    @property
    def runs_in_genie(self) -> bool:
        return not runtimes.is_for_geniex_alone(self.config.target, self.spec)

    @property
    def has_float_table(self) -> bool:
        """Tell whether the embedding ships in float32, as GenieX's drivers for pictures need."""
        return bool(self.spec.vision) and not self.runs_in_genie

    @property
    def has_wide_matmul(self) -> bool:
        """Tell whether every chip can have 16-bit weights and a 16-bit KV cache."""
        return all(target.soc.htp_arch >= WIDE_MATMUL_ARCH for target in self.targets)

    @property
    def text_files(self) -> TextFiles:
        template = self.config.chat.template
        return TextFiles(
            self.repository.folder, self.adapter_folder, Path(template) if template else None
        )

    def model_files(self) -> ModelFiles:
        """Locate the model's files, once the weights are on this machine."""
        switchable = tuple(adapter.folder for adapter in self.switchable.values())
        shards = model_shards(self.repository, self.base_spec)
        return ModelFiles(self.repository.folder, shards, self.adapter_folder, switchable)

    @property
    def least_qairt(self) -> str:
        """Give the oldest release that loads the binaries, and resets their dialog rightly."""
        switches_contexts = self.variants[-1].sliding_slots and len(self.context_lengths) > 1
        compiler = release(self.qairt or "")
        resets_wrongly = (switches_contexts or self.tree) and is_newer(FIXES_RESET, compiler)
        return FIXES_RESET if resets_wrongly else compiler

    @property
    def context_lengths(self) -> list[int]:
        return sorted({variant.context for variant in self.variants})

    @property
    def lacks_adapters(self) -> bool:
        """Tell whether an adapter could not be read."""
        model = self.config.model
        return bool(model.adapter and not self.adapter) or len(model.adapters) > len(
            self.switchable
        )

    @property
    def adapter_folder(self) -> Path | None:
        return self.adapter.folder if self.adapter else None


def locate_model(config: Config) -> Repository:
    return locate(config.model.id, "model.id", config.model.revision)


def make_plan(
    config: Config,
    memory: int,
    publishing: bool = True,
    watch: Watch | None = None,
    repository: Repository | None = None,
) -> Plan:
    """Check a config and plan its run. `memory` is the budget of the whole process tree."""
    repository = repository or locate_model(config)
    if is_embedder(repository):
        raise InputError(GENERATES_NO_TEXT)
    watch = watch or Watch()
    watch.add([repository.folder / "config.json"])
    base_spec = read_spec(model_config := read_config(repository))
    adapter_folder, adapter_faults = None, []
    try:
        adapter_folder = fetch_adapter(config.model.adapter) if config.model.adapter else None
    except InputError as error:
        adapter_faults.append(str(error))
    if config.model.vision and has_vision_encoder(model_config):
        processor = fetch_processor(repository, adapter_folder)
        base_spec = _with_vision(base_spec, config, model_config, processor, watch)
    base_spec = with_stored_widths(base_spec, headers := stored_headers(repository))
    grid = stored_grid(headers, base_spec, model_config)
    config = with_stored_grid(config, base_spec, grid)
    keeps_grid = keeps(config, base_spec, grid)

    spec, adapter, switchable, unreadable = _with_adapters(base_spec, config, adapter_folder, watch)
    config = config.model_copy(deep=True)
    config.evaluation.default_to(max_kl=default_max_kl(spec, config.quantizer))
    chips, kv_cache = target_chips(config), config.quantizer.kv_cache
    if kv_cache.bits == "auto" and any(soc.htp_arch < WIDE_MATMUL_ARCH for soc in chips):
        kv_cache.bits = 8
    table_faults = list(checks.table_faults(config, spec))
    if spec.token_input_size or spec.vision:
        config.target.embedding = "table"
    target, table_warnings = config.target, list(checks.table_warnings(config, spec))
    asked_runtimes, runtime_faults = target.runtime, list(runtimes.model_faults(config, spec))
    target.runtime = runtimes.chosen(config, spec)
    config.place_embedding("graph" if table_warnings else target.embedding)

    if switches := bool(spec.experts) and not why_dense(config, spec):
        target.weight_sharing = False
    sizes = estimates.block_sizes(spec, config)
    # The shorter graphs are a bonus, so a run that fits only without them goes ahead without them.
    all_share = target.weight_sharing and all(soc.has_genie for soc in chips)
    wanted = context_lengths_to_compile(target, spec) if all_share else target.context_lengths
    longest_step = max((tree.step_length for tree in candidate_trees(target)), default=1)
    for contexts in (wanted, target.context_lengths):
        lengths = target.prefill_length, contexts, longest_step
        variants = graph_variants(spec, *lengths, target.names_geniex)
        splitter = Splitter(spec, _compiled_blocks(config, sizes), variants, memory - PARENT_MEMORY)
        if splitter.fits(splits := splitter.choose(target.splits)):
            break
    if runtimes.is_for_geniex_alone(target, spec):
        variants = with_short_caches(spec, variants, splits)
    variants = tuple(replace(v, switches_experts=switches and v.tokens == 1) for v in variants)
    quantize_memory = estimates.quantize_memory(spec, config)
    training_memory = estimates.speculation_memory(spec, config)[0] * target.speculation

    encoders = plan_encoders(spec, config)
    binaries = cache(
        partial(_decoder_binaries, spec, sizes, splits, variants, target.verify == "full")
    )
    compiler = BACKENDS[target.backend].qairt_version(target.qairt)

    def plan_target(soc: Soc) -> ChipPlan:
        output = config.output / soc.id if isinstance(target.soc, list) else config.output
        shared = target.weight_sharing and soc.has_genie
        faults = (
            *checks.chip_faults(config, spec.needs_float16, soc),
            *runtimes.chip_faults(asked_runtimes, soc),
            *(runtimes.version_faults(config, spec, compiler) if soc.has_genie else ()),
            *(output_faults(output) if publishing else ()),
        )
        loads_in = tuple(target.runtime or ()) if soc.has_genie else ()
        planned = (*binaries(shared), *map(encoder_binary, encoders.values()))
        return ChipPlan(soc, output, shared, loads_in, planned, faults)

    too_old = needs_newer_runtime(target, spec)
    faults = [
        *adapter_faults,
        *unreadable,
        *unchanged_faults(adapter, switchable, base={}),
        *checks.model_faults(config, repository, base_spec, headers),
        *checks.host_faults(config),
        *checks.embedder_key_faults(config),
        *checks.genie_faults(config),
        *checks.state_faults(config, spec),
        *speculation_faults(config, spec, compiler),
        *expert_faults(config, spec),
        *table_faults,
        *vision_faults(config, spec),
        *checks.encoder_faults(encoders.values(), memory),
        *runtime_faults,
        *([too_old] if too_old and target.qairt else []),
        *(index_faults(config.output) if publishing and isinstance(target.soc, list) else ()),
        *checks.recipe_faults(config, spec),
        *checks.length_faults(config, spec),
        *checks.size_faults(config, splitter, splits, max(quantize_memory, training_memory)),
        *checks.data_faults(config),
        *checks.sign_off_faults(config),
    ]
    plan = Plan(
        config=config,
        repository=repository,
        base_spec=base_spec,
        adapter=adapter,
        switchable=switchable,
        spec=spec,
        sizes=sizes,
        splits=splits,
        variants=variants,
        encoders=encoders,
        targets=[plan_target(soc) for soc in chips],
        asked_runtimes=asked_runtimes,
        quantize_memory=quantize_memory,
        keeps_grid=keeps_grid,
        faults=faults,
        warnings=[
            *checks.model_warnings(config, spec),
            *unused_file_warnings([repository.folder, adapter_folder], base_spec),
            *table_warnings,
            *runtimes.warnings(target, spec),
            *([too_old] if too_old and not target.qairt else []),
            *([DROPPED] if contexts != wanted else []),
            *checks.split_warnings(config, splitter, splits),
            *checks.warnings(config, chips, keeps_grid),
            *grid_warnings(config, base_spec, grid),
        ],
    )
    if asked_runtimes and not repository.hub_id:  # a Hub model's template is not here yet
        obstacle = None if plan.text_files.templates() else NO_TEMPLATE
        faults += runtimes.template_faults(asked_runtimes, obstacle)
    return plan


def _with_vision(
    spec: ModelSpec, config: Config, model_config: dict[str, Any], processor: Path, watch: Watch
) -> ModelSpec:
    """Add the vision encoder, from config.json and the processor's files."""
    watch.add(file for name in PROCESSOR_FILES if (file := processor / name).exists())
    limits = config.model.max_tiles, config.model.image_size
    return spec.with_vision_encoder(
        read_vision_encoder(model_config, processor, spec.hidden_size, *limits)
    )


def _with_adapters(
    spec: ModelSpec, config: Config, merged_folder: Path | None, watch: Watch
) -> tuple[ModelSpec, Adapter | None, dict[str, Adapter], list[str]]:
    """Give the spec with its adapters, the merged one, the switchable ones, and any fault."""

    def open_adapter(folder: Path, spec: ModelSpec) -> Adapter:
        watch.add(adapter_files(folder))
        return read_adapter(folder, spec)

    merged, switchable = None, {}
    try:
        if merged_folder:
            merged = open_adapter(merged_folder, spec)
            spec = merged.spec
        for name, source in config.model.adapters.items():
            with about(name):
                switchable[name] = open_adapter(fetch_adapter(source), spec)
        return with_room_for(spec, switchable), merged, switchable, []
    except InputError as error:
        return spec, merged, switchable, [str(error)]


def _compiled_blocks(config: Config, sizes: Sizes) -> Sizes:
    """Leave out the embedding if it ships as a table."""
    in_graph = config.target.embedding == "graph"
    return {b: size for b, size in sizes.items() if in_graph or b.kind != BlockKind.EMBEDDING}


def _decoder_binaries(
    spec: ModelSpec,
    sizes: Sizes,
    splits: Sequence[Split],
    variants: tuple[Variant, ...],
    verifies_fully: bool,
    shared: bool,
) -> tuple[Binary, ...]:
    """Plan a binary for each split if its graphs share their weights, or else for each graph."""

    def binary(name: str, split: Split, graphs: tuple[Variant, ...]) -> Binary:
        block_sizes = [sizes[block] for block in split.blocks]
        # Every weight of a binary is run: through its decode graphs, if it has any.
        decoding = tuple(variant for variant in graphs if variant.role is Role.DECODE)
        emulated = graphs if verifies_fully or not decoding else decoding
        return Binary(
            f"{name}.bin",
            split,
            graphs,
            emulated,
            estimates.binary_bytes(spec, block_sizes, graphs),
            estimates.compile_memory(spec, block_sizes, graphs),
            estimates.compile_seconds(block_sizes, len(graphs)),
            estimates.verify_seconds(spec, block_sizes, emulated, verifies_fully),
        )

    if shared:
        return tuple(binary(f"model_{split.label}", split, variants) for split in splits)
    return tuple(binary(v.graph_name(s), s, (v,)) for v in variants for s in splits)


def encoder_binary(encoder: Encoder) -> Binary:
    return Binary(
        f"{encoder.variant.graph_name(encoder.split)}.bin",
        encoder.split,
        (encoder.variant,),
        (encoder.variant,),
        encoder.binary_bytes,
        encoder.compile_memory,
        encoder.compile_seconds,
        encoder.verify_seconds,
    )


def target_chips(config: Config) -> list[Soc]:
    def resolve(chip: str | Chip) -> Soc:
        soc = find_soc(chip) if isinstance(chip, str) else Soc(name=chip.id, **chip.model_dump())
        assert soc is not None  # the schema has checked
        if not isinstance(chip, str):  # it may describe a listed chip under another name
            usual = (known.platform for known in SOCS if known.soc_model == soc.soc_model)
            soc = replace(soc, platform=next(usual, soc.platform))
        platform = config.target.platform or soc.platform
        return replace(soc, vtcm_mb=config.target.vtcm_mb or soc.vtcm_mb, platform=platform)

    listed = config.target.soc
    return [resolve(chip) for chip in (listed if isinstance(listed, list) else [listed])]
