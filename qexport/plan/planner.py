"""What a run would build and what it needs, from the YAML, `config.json` and the adapter."""

from dataclasses import dataclass, replace
from pathlib import Path

from qexport.bundle.publish import output_faults
from qexport.config.schema import Chip, Config
from qexport.errors import InputError
from qexport.genie.interface import Split, Variant
from qexport.model.adapter import Adapter, read_adapter
from qexport.model.source import Repository, fetch_adapter, locate, read_config
from qexport.model.spec import ModelSpec, read_spec
from qexport.plan import checks, estimates
from qexport.plan.estimates import BlockSize
from qexport.plan.splits import Splitter
from qexport.qnn.socs import WEIGHT_SHARING_ARCH, Soc, find_soc


@dataclass(frozen=True)
class Binary:
    name: str
    split: Split
    variants: tuple[Variant, ...]
    bytes: int  # estimates, all three
    compile_memory: int
    compile_seconds: float


@dataclass(frozen=True)
class Target:
    soc: Soc
    output: Path
    weight_sharing: bool
    binaries: tuple[Binary, ...]
    faults: tuple[str, ...]  # its own: the other targets can go on


@dataclass(frozen=True)
class Plan:
    config: Config  # with the model's own defaults filled in
    repository: Repository
    base_spec: ModelSpec  # of the checkpoint as it is stored
    adapter: Adapter | None
    spec: ModelSpec  # with the adapter merged in
    blocks: list[BlockSize]
    splits: list[Split]
    variants: tuple[Variant, ...]
    targets: list[Target]
    quantize_memory: int
    faults: list[str]
    warnings: list[str]

    @property
    def adapter_folder(self) -> Path | None:
        return self.adapter.folder if self.adapter else None

    @property
    def all_faults(self) -> list[str]:
        return [*self.faults, *(fault for target in self.targets for fault in target.faults)]


def make_plan(config: Config, memory: int, publishing: bool = True) -> Plan:
    """`memory` is the budget of the whole process tree."""
    repository = locate(config.model.id, "model.id", config.model.revision)
    base_spec = read_spec(read_config(repository))
    adapter, adapter_faults = None, []
    if config.model.adapter:
        try:
            adapter = read_adapter(fetch_adapter(config.model.adapter), base_spec)
        except InputError as error:
            adapter_faults.append(str(error))
    spec = adapter.spec if adapter else base_spec
    config = config.model_copy(deep=True)
    config.quantizer.kv_cache.default_to(bits=spec.family.kv_bits)
    target = config.target

    steps = dict.fromkeys((target.prefill_length, 1))
    variants = tuple(Variant(step, context) for context in target.context_lengths for step in steps)
    blocks = estimates.block_sizes(spec, config)
    splitter = Splitter(spec, blocks, variants, memory - estimates.PARENT_MEMORY)
    if target.splits == "auto":
        splits = splitter.automatic() or splitter.cut(len(blocks))
    else:
        splits = splitter.cut(min(target.splits, len(blocks)))
    quantize_memory = estimates.quantize_memory(spec, config)

    def binary(name: str, split: Split, graphs: tuple[Variant, ...]) -> Binary:
        own = blocks[split.start : split.stop]
        size, peak = (
            estimates.binary_bytes(spec, own, graphs),
            estimates.compile_memory(spec, own, graphs),
        )
        return Binary(
            f"{name}.bin", split, graphs, size, peak, estimates.compile_seconds(own, len(graphs))
        )

    def plan_target(soc: Soc) -> Target:
        output = config.output / soc.id if isinstance(target.soc, list) else config.output
        shared = target.weight_sharing and soc.htp_arch >= WEIGHT_SHARING_ARCH
        if shared:
            binaries = [binary(f"model_{split.label}", split, variants) for split in splits]
        else:
            binaries = [binary(v.graph_name(s), s, (v,)) for v in variants for s in splits]
        faults = (*checks.chip_faults(config, soc), *(output_faults(output) if publishing else ()))
        return Target(soc, output, shared, tuple(binaries), faults)

    chips = _chips(config)
    faults = [
        *adapter_faults,
        *checks.host_faults(config),
        *checks.recipe_faults(config, spec),
        *checks.length_faults(config, spec),
        *checks.size_faults(config, splitter, splits, quantize_memory),
        *checks.data_faults(config),
    ]
    return Plan(
        config=config,
        repository=repository,
        base_spec=base_spec,
        adapter=adapter,
        spec=spec,
        blocks=blocks,
        splits=splits,
        variants=variants,
        targets=[plan_target(soc) for soc in chips],
        quantize_memory=quantize_memory,
        faults=faults,
        warnings=[
            *checks.model_warnings(config, repository, spec, adapter),
            *checks.warnings(config, chips),
            *checks.gate_warnings(config, spec),
        ],
    )


def _chips(config: Config) -> list[Soc]:
    def resolve(chip: str | Chip) -> Soc:
        soc = find_soc(chip) if isinstance(chip, str) else Soc(name=chip.id, **chip.model_dump())
        assert soc is not None  # the schema has checked
        return replace(soc, vtcm_mb=config.target.vtcm_mb or soc.vtcm_mb)

    listed = config.target.soc
    return [resolve(chip) for chip in (listed if isinstance(listed, list) else [listed])]
