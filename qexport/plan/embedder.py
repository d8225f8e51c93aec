"""What the export of an embedding model would build and what it needs, without its weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

from qexport import units
from qexport.bundle.index import index_faults
from qexport.bundle.publish import output_faults
from qexport.cache.watch import Watch
from qexport.checkpoint.folder import CONFIG, refuse_stray_adapters
from qexport.checkpoint.sentence_transformers import SentenceSettings, read_settings
from qexport.checkpoint.source import Repository, read_config
from qexport.config.recipe import Recipe
from qexport.config.rules import Module, embedder_modules
from qexport.config.schema import GENIE, Config
from qexport.errors import InputError
from qexport.genie.interface import Role, Split, Variant
from qexport.host import PARENT_MEMORY
from qexport.model.embedder import ENCODERS, EmbedderSpec, EncoderSpec, read_encoder
from qexport.model.families import FAMILIES
from qexport.model.network import EMBEDDER
from qexport.model.reading import read_spec
from qexport.model.spec import ModelSpec
from qexport.plan import checks, estimates
from qexport.plan.encoders import Encoder
from qexport.plan.estimates import MIB
from qexport.plan.planner import BasePlan, ChipPlan, encoder_binary, target_chips
from qexport.qnn.socs import MAX_BINARY_BYTES, WIDE_MATMUL_ARCH, Soc
from qexport.qnn.throughput import ENCODER_SPREAD, PREFILLS
from qexport.report.results import EmbedderSummary, Latency

_CALIBRATION_TOKENS, _EVALUATION_TOKENS = 6144, 16384
# The default gates, as the cosine and the share of the top ten, by the narrowest weights' bits.
_GATES = {16: (0.995, 0.95), 8: (0.995, 0.95), 4: (0.95, 0.8)}
_FOR_GENERATORS = (
    *("model.adapter", "model.adapters", "model.max_tiles", "model.image_size", "chat"),
    *("quantizer.average_bits", "quantizer.head", "calibration.images", "evaluation.images"),
    *(f"evaluation.{key}" for key in ("expected_column", "match", "min_correct", "max_lost")),
    *("evaluation.answer_tokens", "evaluation.prompt_template"),
    *("target.speculation", "target.embedding", "target.experts", "target.genie"),
)


@dataclass(frozen=True)
class EmbedderPlan(BasePlan):
    spec: EmbedderSpec
    settings: SentenceSettings  # with the config's prefixes
    encoder: Encoder

    @property
    def float_memory(self) -> int:
        """Estimate the bytes of transformers' model, which is held whole."""
        layers = sum(kind.parameters for kind in self.spec.layer_kinds)
        return 900 * MIB + 6 * (layers + self.spec.vocab_size * self.spec.hidden_size)

    @property
    def least_memory(self) -> int:
        needs = self.float_memory, self.encoder.quantize_memory, self.encoder.compile_memory
        return max(needs) + PARENT_MEMORY

    @property
    def bundle_bytes(self) -> int:
        return self.encoder.binary_bytes + 32 * self.spec.vocab_size

    @property
    def summary(self) -> EmbedderSummary:
        def latency(soc: str) -> Latency:
            ms = self.spec.products / PREFILLS[soc].encoder_products_per_ms
            spread = (1, 1 - ENCODER_SPREAD, 1 + ENCODER_SPREAD)
            return Latency(self.spec.length, *(round(ms * n, 1) for n in spread))

        times = {t.soc.id: latency(t.soc.id) for t in self.targets if t.soc.id in PREFILLS}
        spec, prefixes = self.spec, self.settings.prefixes
        return EmbedderSummary(spec.vector_size, spec.length, spec.pooling.mode, prefixes, times)


def plan_embedder(
    config: Config,
    repository: Repository,
    memory: int,
    publishing: bool = True,
    watch: Watch | None = None,
) -> EmbedderPlan:
    """Check a config and plan its run. `memory` is the budget of the whole process tree."""
    body = read_body(repository)
    refuse_stray_adapters(name for name in repository.listing() if not name.parent.parts)
    settings = read_settings(repository, body.hidden_size)
    (watch or Watch()).add([repository.folder / CONFIG, *settings.files])
    given = {"query": config.model.query_prefix, "passage": config.model.passage_prefix}
    prefixes = settings.prefixes | {kind: text for kind, text in given.items() if text is not None}
    longest = min(settings.longest_text or 1 << 30, body.max_position_embeddings)
    spec = EmbedderSpec(body, settings.pooling, min(longest, config.target.context_lengths[-1]))

    key_faults, config = list(_key_faults(config)), _with_defaults(config)
    modules, unmatched = embedder_modules(spec, config.quantizer)
    encoder = _encoder(spec, config, list(modules.values()))
    several = isinstance(config.target.soc, list)

    def plan_target(soc: Soc) -> ChipPlan:
        output = config.output / soc.id if several else config.output
        faults = [*checks.chip_faults(config, None, soc), *output_faults(output)] * publishing
        if soc.htp_arch < WIDE_MATMUL_ARCH:
            faults = [f"target.soc: an embedding model needs HTP v73, which {soc.id} is not."]
        return ChipPlan(soc, output, False, (GENIE,), (encoder_binary(encoder),), tuple(faults))

    plan = EmbedderPlan(
        config=config,
        repository=repository,
        targets=[plan_target(soc) for soc in target_chips(config)],
        faults=[
            *key_faults,
            *_body_faults(spec),
            *(
                f"quantizer.rules[{n}].match matches no module. Names look like "
                f"{next(iter(modules))}, and * stands for any part."
                for n in unmatched
            ),
            *checks.format_faults(list(modules.values())),
            *checks.host_faults(config),
            *checks.data_faults(config),
            *(index_faults(config.output) if publishing and several else ()),
        ],
        warnings=[
            f"Texts are cut at the {spec.length:,} tokens of target.context_length, and this "
            f"model's own library cuts them at {longest:,}."
        ]
        * (spec.length < longest),
        spec=spec,
        settings=replace(settings, prefixes=prefixes),
        encoder=encoder,
    )
    plan.faults.extend(_size_faults(plan, memory))
    return plan


def read_body(repository: Repository) -> EncoderSpec | ModelSpec:
    config = read_config(repository)
    kind = config.get("model_type")
    if isinstance(kind, str) and kind in ENCODERS:
        return read_encoder(config)
    is_causal = config.get("is_causal", True) and not config.get("use_bidirectional_attention")
    if not (isinstance(kind, str) and kind in FAMILIES and is_causal):
        raise InputError(
            f"model.id is an embedding model of the type {kind!r}, and qexport has the encoders "
            f"{', '.join(ENCODERS)} and causal decoders such as qwen3. Use one of those."
        )
    return replace(read_spec(config), tie_word_embeddings=True)  # it needs no LM head


def _with_defaults(config: Config) -> Config:
    config = config.model_copy(deep=True)
    recipe, evaluation = config.quantizer, config.evaluation
    if recipe.kv_cache.bits == "auto":  # no keys or values are kept, so their width costs little
        recipe.kv_cache.bits = 16
    config.calibration.default_to(tokens=max(config.calibration.tokens, _CALIBRATION_TOKENS))
    evaluation.default_to(tokens=_EVALUATION_TOKENS)
    cosine, top_ten = _GATES[min(form.bits for form in recipe.formats)]
    evaluation.min_cosine = cosine if evaluation.min_cosine is None else evaluation.min_cosine
    evaluation.min_top_ten = top_ten if evaluation.min_top_ten is None else evaluation.min_top_ten
    return config


def _key_faults(config: Config) -> Iterator[str]:
    recipe = Recipe(preset=config.quantizer.preset, weights=config.quantizer.weights)
    plain = {"model": {"id": "-"}, "quantizer": recipe, "target": {"soc": config.target.soc}}
    usual = Config.model_validate(plain)
    changed = [
        key
        for key in (*_FOR_GENERATORS, "evaluation.max_kl")
        if attrgetter(key)(config) != attrgetter(key)(usual)
    ]
    changed += ["target.runtime: geniex"] * config.target.names_geniex
    changed += ["target.splits"] * (config.target.splits not in ("auto", 1))
    changed += ["target.context_length as a list"] * (len(config.target.context_lengths) > 1)
    yield from (f"{key} does not apply to an embedding model. Remove it." for key in changed)


def _body_faults(spec: EmbedderSpec) -> Iterator[str]:
    if isinstance(body := spec.body, EncoderSpec):
        return
    if body.has_state or body.token_input_size or body.kv_source_layers or body.needs_float16:
        yield f"model.id: a {body.model_type} decoder cannot be an embedding model. Use another."
    elif spec.length > (
        limit := min(body.sliding_window or 1 << 30, *body.context_limits.values())
    ):
        yield f"target.context_length: this model embeds at most {limit:,} tokens. Use that."


def _size_faults(plan: EmbedderPlan, memory: int) -> Iterator[str]:
    if plan.encoder.binary_bytes >= MAX_BINARY_BYTES:
        yield (
            f"The model would be one binary of {units.size(plan.encoder.binary_bytes)}, and a "
            "device loads at most 2 GiB. Use quantizer.preset: w4a16-block, or a smaller model."
        )
    if plan.least_memory > memory:
        yield (
            f"This export needs about {units.size(plan.least_memory)} of memory, and has "
            f"{units.size(memory)}. Raise --max-memory, or lower target.context_length."
        )


def _encoder(spec: EmbedderSpec, config: Config, modules: list[Module]) -> Encoder:
    table = spec.vocab_size * spec.hidden_size
    weights = sum(estimates.stored_bytes(module, module.format.bits) for module in modules)
    if isinstance(spec.body, ModelSpec):
        memory = estimates.quantize_memory(spec.body, config)
    else:  # the table as it is converted, or every linear's inputs
        inputs = 32 * config.calibration.tokens * (spec.body.inner_size + 2 * spec.hidden_size)
        memory = 800 * MIB + max(20 * table, inputs)
    return Encoder(
        "embedding model",
        Split(1, 1, spec.blocks, EMBEDDER),
        Variant(Role.TEXT, spec.length, 0),
        weight_bytes=weights + table * config.quantizer.embedding.bits // 8,
        products=spec.products,
        quantize_memory=memory,
        calibration_inputs=0,
        evaluation_inputs=0,
    )
