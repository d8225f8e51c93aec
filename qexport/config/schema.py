"""The YAML's schema. A validated Config has the preset's choices filled in."""

import re
from pathlib import Path
from string import Formatter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    StrictInt,
    StringConstraints,
    Tag,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from qexport import qairt
from qexport.config.presets import PRESETS, calibration_tokens, preset_with
from qexport.config.recipe import Recipe
from qexport.config.section import Section, Text, not_one_of, one_of
from qexport.genie.speculation import PREFIX_SLOTS, reserved_slots
from qexport.qnn.backends import BACKENDS
from qexport.qnn.socs import PLATFORMS, find_soc

BUILTIN = "builtin"
MAX_CONTEXT = 131_072
MAX_SEQUENCE = 32_768
MAX_TOKENS = 16_777_216
MATCHES = ("exact", "contains", "verbatim", "regex", "json", "number", "tool_call")
GENIE, GENIEX = "genie", "geniex"
_RENDERING_ARGUMENTS = {
    *("messages", "conversation", "tools", "chat_template", "add_generation_prompt", "tokenize"),
    *("continue_final_message", "return_dict", "return_assistant_tokens_mask", "self"),
}


def known_soc(name: str) -> str:
    if soc := find_soc(name):
        return soc.id
    # No near name is offered: a binary for a neighbouring chip does not load.
    raise ValueError(
        f"{name!r} is not a known chip. `qexport socs` lists them. Describe another in target.soc "
        "as {id: ..., soc_model: ..., htp_arch: ...}, with the soc_model that QNN's documentation "
        "gives it; a binary loads only on the chip that it was built for"
    )


def _distinct(values: list[Any]) -> list[Any]:
    names = [getattr(value, "id", value) for value in values]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{twice[0]} is listed twice; remove one")
    return values


def _shape(value: object) -> str:
    """Pick a union's branch, so that a fault is reported once and not for every branch."""
    if isinstance(value, list):
        return "<list>"
    return "<section>" if isinstance(value, dict | BaseModel) else "<value>"


def _listed(given: object) -> object:
    return given if isinstance(given, list) else [given]


def _bool_or_full(given: object) -> object:
    if str(given).strip().lower() == "full":
        return "full"
    try:
        return TypeAdapter(bool).validate_python(given)
    except ValidationError:
        raise ValueError(not_one_of(given, ["true", "full", "false"])) from None


def _qairt_release(given: object) -> str:
    text = f"{given:.2f}" if isinstance(given, float) else str(given).strip()  # YAML's 2.50 is 2.5
    if not qairt.VERSION.fullmatch(text) or len(text) > 32:
        raise ValueError(f'{text[:40]!r} is not a version; write one such as "2.50"')
    if qairt.is_newer(qairt.OLDEST, text):
        raise ValueError(
            f"qexport builds for QAIRT {qairt.OLDEST} or newer, and {text} would load none of its "
            "binaries; upgrade the app's runtime"
        )
    return qairt.release(text)


SequenceLength = Annotated[int, Field(ge=2, le=MAX_SEQUENCE)]
ContextLength = Annotated[int, Field(ge=2, le=MAX_CONTEXT)]
Vtcm = Annotated[int, Field(ge=1, le=64)]


def _adapter_names(adapters: dict[str, str]) -> dict[str, str]:
    """Check the adapters' names, which become folders on systems that may ignore letter case."""
    for name in adapters:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
            raise ValueError(f"{name[:80]!r} cannot name an adapter; use letters, digits, _ and -")
    _distinct([name.lower() for name in adapters])
    return adapters


Verbatim = Annotated[str, StringConstraints(strip_whitespace=False, max_length=1 << 17)]


class Model(Section):
    id: Text
    """A Hugging Face Hub id, or a folder with config.json, safetensors and a tokenizer."""
    revision: Text = "main"
    """A branch, tag or commit on the Hub."""
    adapter: Text | None = None
    """A LoRA of PEFT or MLX, as a folder or a Hub id, merged on load."""
    adapters: Annotated[dict[str, Text], Field(max_length=16), AfterValidator(_adapter_names)] = (
        Field(default_factory=dict)
    )
    """LoRAs by name, which Genie switches at run time."""
    vision: Annotated[Literal["auto", False], one_of("auto", False)] = "auto"
    """auto exports the image encoder if there is one; false, the text model alone."""
    max_tiles: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The most tiles that a picture is cut into; by default, as the model's processor says."""
    image_size: Annotated[int, Field(ge=16, le=1792)] | None = None
    """For Qwen's vision encoders, the side that an image is resized to: 448 by default."""
    query_prefix: Verbatim | None = None
    """For an embedding model, what precedes a query; by default, as the model's files say."""
    passage_prefix: Verbatim | None = None
    """For an embedding model, what precedes a passage; by default, as the model's files say."""


PassedOn = dict[Verbatim, Any]


class Sampler(Section):
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    """0 always takes the likeliest token."""
    top_k: Annotated[int, Field(ge=0, le=1 << 24)] = 0
    """Choose among this many of the likeliest tokens; 0 is all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling: choose among the likeliest tokens that add up to this probability."""
    seed: Annotated[int, Field(ge=0, lt=1 << 31)] = 42
    """The seed of the random number generator."""


def template_variables(options: dict[str, Any]) -> dict[str, Any]:
    if taken := sorted(options.keys() & _RENDERING_ARGUMENTS):
        raise ValueError(f"qexport sets {', '.join(taken)} itself; remove it")
    return options


class GrammarSection(Section):
    json_schema: Text | None = None
    """A JSON Schema's file."""
    regex: Annotated[Verbatim, Field(min_length=1)] | None = None
    """A pattern that the whole answer matches."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.json_schema is None) == (self.regex is None):
            raise ValueError("give either json_schema or regex")
        return self


class ChatSection(Section):
    system_prompt: Verbatim | None = None
    """The system prompt for every prompt and chat that does not have one."""
    tools: Text | None = None
    """A JSON file with OpenAI's list of functions, for every prompt and chat that has none."""
    grammar: GrammarSection | None = None
    """Constrains every answer, on the host as on the device."""
    sample_prompt: Annotated[Verbatim, Field(pattern=r"\S")] | None = None
    """The question of the bundle's acceptance test, which ships with the simulation's answer."""
    template: Text | None = None
    """A Jinja file, in place of the checkpoint's chat template."""
    template_options: Annotated[PassedOn, AfterValidator(template_variables)] = Field(
        default_factory=dict
    )
    """Variables for the template, such as enable_thinking."""
    stop_tokens: Annotated[
        list[StrictInt | Verbatim],
        BeforeValidator(_listed),
        Field(max_length=256),
    ] = Field(default_factory=list)
    """More tokens that end an answer, as text or ids."""
    sampler: Annotated[
        Annotated[Literal["greedy", "model"], one_of("greedy", "model"), Tag("<value>")]
        | Annotated[Sampler, Tag("<section>")],
        Discriminator(_shape),
    ] = "greedy"
    """greedy; model, which follows generation_config.json; or the settings themselves."""


class Data(Section):
    data: Text = BUILTIN
    """builtin, a file, a folder, or a Hub data set as owner/name."""
    column: Text | None = None
    """The field that holds the text, where it is not text, messages, or prompt and completion."""
    subset: Text | None = None
    """A Hub data set's configuration."""
    split: Text = "train"
    """A Hub data set's split."""
    sequence_length: SequenceLength = 512
    """Tokens in a window; independent of target.context_length."""


class Calibration(Data):
    tokens: Annotated[int, Field(ge=2, le=MAX_TOKENS)] = calibration_tokens("nearest")
    """How many tokens to calibrate on."""
    images: Text = BUILTIN
    """For a model that takes images: builtin, or a folder. Records may name their own too."""


def _names_fields(template: str) -> str:
    try:
        fields = [part[1:] for part in Formatter().parse(template) if part[1] is not None]
    except ValueError:
        fields = []
    if not fields or any(not name or form or conversion for name, form, conversion in fields):
        raise ValueError("name each field in braces, as in {question}, and double any other brace")
    return template


class Evaluation(Data):
    tokens: Annotated[int, Field(ge=0, le=MAX_TOKENS)] = 4096
    """How many tokens to score; 0 skips the evaluation and its gate."""
    images: Text = BUILTIN
    """For a model that takes images: builtin, or a folder. KL is scored on answers about them."""
    max_kl: Annotated[float, Field(ge=0)] = 0.05
    """The gate: the highest mean KL(float || quantized) per token, in nats."""
    prompts: Text | None = None
    """A file of prompts for both the float and the quantized model, with the expected answers."""
    prompt_column: Text | None = None
    """The field that holds the question, where qexport cannot tell."""
    expected_column: Text | None = None
    """The field that holds the right answer, where qexport cannot tell; none if there is none."""
    prompt_template: Annotated[Verbatim, AfterValidator(_names_fields)] | None = None
    """How a record's fields make its question, such as "{context}\\n\\n{question}"."""
    ignore_columns: Annotated[list[Text], BeforeValidator(_listed), Field(max_length=256)] = Field(
        default_factory=list
    )
    """Fields of those records that are not meant for the model."""
    match: Annotated[
        Literal["exact", "contains", "verbatim", "regex", "json", "number", "tool_call"],
        one_of(*MATCHES),
    ] = "exact"
    """How an answer is compared with the expected one."""
    min_correct: Annotated[float, Field(ge=0, le=1)] | None = None
    """A gate: the least share of the task that the quantized model must get right."""
    max_lost: Annotated[int, Field(ge=0)] | None = None
    """A gate: the most answers that may be right in float and wrong quantized. Without it,
    accuracy may be at most 1 percentage point below the float model's."""
    baseline: Text | None = None
    """A gate: an earlier bundle or report, which this run must not be worse than."""
    answer_tokens: Annotated[int, Field(ge=1, le=MAX_SEQUENCE)] = 32
    """The most tokens to generate for each of those prompts."""
    min_cosine: Annotated[float, Field(ge=0, le=1)] | None = None
    """An embedding model's gate: the lowest cosine of any text's vector to the float one."""
    min_top_ten: Annotated[float, Field(ge=0, le=1)] | None = None
    """An embedding model's gate: the least share of the queries' ten best passages to keep."""


class Chip(Section):
    id: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_+-]{0,63}$")]
    """A name of letters, digits, _, + and -."""
    soc_model: Annotated[int, Field(ge=1, le=65_535)]
    """QNN's number for the chip."""
    htp_arch: Annotated[
        int, Field(ge=68, le=999), BeforeValidator(lambda arch: str(arch).lstrip("vV"))
    ]
    """The NPU's generation, such as v79."""
    vtcm_mb: Vtcm | None = None
    """Its tightly coupled memory."""
    aihub_device: Text | None = None
    """Its device name on Qualcomm AI Hub."""


_KnownSoc = Annotated[Annotated[Text, AfterValidator(known_soc)], Tag("<value>")]
_OwnSoc = Annotated[Chip, Tag("<section>")]
_SocList = Annotated[
    list[Annotated[_KnownSoc | _OwnSoc, Discriminator(_shape)]],
    Field(min_length=1, max_length=64),
    AfterValidator(_distinct),
    Tag("<list>"),
]
_ContextList = Annotated[
    list[ContextLength], Field(min_length=1, max_length=8), AfterValidator(_distinct), Tag("<list>")
]
_Auto = Annotated[Literal["auto"], one_of("auto"), Tag("<word>")]
_Runtimes = Annotated[
    list[Annotated[Literal["genie", "geniex"], one_of(GENIE, GENIEX)]],
    BeforeValidator(_listed),
    AfterValidator(_distinct),
]
_Count = Annotated[int, Field(ge=1, le=1024), Tag("<value>")]


class Target(Section):
    soc: Annotated[_KnownSoc | _OwnSoc | _SocList, Discriminator(_shape)]
    """A chip's id or name, a description of one, or a list: one bundle each, under output/SOC/."""
    context_length: Annotated[
        Annotated[ContextLength, Tag("<value>")] | _ContextList, Discriminator(_shape)
    ] = 1024
    """Prompt and answer together, in tokens. A single length over 1024 also gets graphs for
    shorter contexts, which are faster. A list is used as given."""
    prefill_length: Annotated[int, Field(ge=1, le=4096)] = 128
    """Prompt tokens in one step."""
    splits: Annotated[
        _Auto | _Count, Discriminator(lambda v: "<word>" if str(v)[:1].isalpha() else "<value>")
    ] = "auto"
    """How many parts the model is compiled in."""
    weight_sharing: bool = True
    """One binary for a split's graphs; false gives one for each, which an x86 host can load."""
    experts: Annotated[
        Literal["auto", "dense", "switched"], one_of("auto", "dense", "switched")
    ] = "auto"
    """In a mixture, a switched decode step reads only the chosen experts, from a second copy."""
    vtcm_mb: Vtcm | None = None
    """Overrides the chip's tightly coupled memory."""
    backend: Annotated[str, one_of(*BACKENDS), Field(json_schema_extra={"enum": [*BACKENDS]})] = (
        "local"
    )
    """Compile here, or on Qualcomm AI Hub."""
    aihub_timeout_s: Annotated[float, Field(gt=0, le=604_800)] = 14_400
    """How long to wait for one binary's AI Hub jobs."""
    verify: Annotated[bool | Literal["full"], BeforeValidator(_bool_or_full)] = True
    """Check the compiled graphs on the emulator. With full, prefill graphs run whole there too."""
    verify_in_genie: bool = False
    """Also run a two-turn chat with the bundle in Genie, and compare it with the simulation."""
    speculation: bool = False
    """Train the model to guess its next tokens, so that Genie decodes the same text faster."""
    speculation_prompts: Annotated[int, Field(ge=8, le=65_536)] = 32
    """How many prompts' answers that training uses. Its time grows in proportion."""
    runtime: _Runtimes | None = None
    """What the bundle must load in: genie, geniex or both. By default, Genie, and GenieX too if
    it can run the same graphs."""
    qairt: Annotated[str, BeforeValidator(_qairt_release)] | None = None
    """The app's QAIRT version, such as "2.50". A newer compiler is refused."""
    embedding: Annotated[Literal["graph", "table"], one_of("graph", "table")] = "graph"
    """In the binaries, or in a table that Genie looks up on the CPU. Gemma 4 and models that
    take images need a table."""
    platform: Annotated[Literal["android", "windows", "linux"], one_of(*PLATFORMS)] | None = None
    """The device's system; by default the chip's usual one."""
    genie: PassedOn = Field(default_factory=dict)
    """Merged into genie_config.json's dialog, for what has no key of its own."""

    @property
    def wants_geniex(self) -> bool:
        return self.runtime is None or GENIEX in self.runtime

    @property
    def names_geniex(self) -> bool:
        return GENIEX in (self.runtime or ())

    @property
    def stop_sequences(self) -> list[str]:
        """List the texts at which `genie` has Genie end an answer."""
        given = self.genie.get("stop-sequence")
        return [str(text) for text in given if text] if isinstance(given, list) else []

    @property
    def context_lengths(self) -> list[int]:
        """List the lengths that were asked for. The plan may add shorter ones."""
        lengths = self.context_length
        return sorted(lengths) if isinstance(lengths, list) else [lengths]

    @property
    def longest_prompt(self) -> int:
        """Give the most tokens of a prompt with all earlier turns.

        Genie's prefill graph keeps no more than this in its cache.
        """
        cache = self.context_lengths[-1] - self.prefill_length - PREFIX_SLOTS * self.speculation
        return min(cache, self.longest_conversation - 1)

    @property
    def longest_conversation(self) -> int:
        """Give the most tokens of a conversation, at which the device ends an answer."""
        return self.context_lengths[-1] - reserved_slots(self.prefill_length) * self.speculation


class Config(Section):
    """A qexport config."""

    model: Model
    chat: ChatSection = Field(default_factory=ChatSection)
    quantizer: Recipe = Field(default_factory=Recipe)
    calibration: Calibration = Field(default_factory=Calibration)
    evaluation: Evaluation = Field(default_factory=Evaluation)
    target: Target
    output: Path = Path("out/model")
    """The bundle's folder; by default out/ and the config file's name."""

    @model_validator(mode="after")
    def _apply_preset(self) -> Self:
        recipe = self.quantizer
        self.place_embedding(self.target.embedding)
        self.calibration.default_to(tokens=calibration_tokens(recipe.rounding, recipe.effort))
        # The plan, which knows the modules' sizes, weighs in those that have another format.
        gate = preset_with(recipe.weights.bits, recipe.weights.block_size).max_kl
        self.evaluation.default_to(max_kl=gate)
        return self

    def place_embedding(self, place: Literal["graph", "table"]) -> None:
        """Choose the embedding's format. Only Genie reads a table whose rows each have a scale."""
        recipe, by_row = self.quantizer, place == "table" and not self.target.wants_geniex
        bits = 8 if by_row else 16 if place == "table" else PRESETS[recipe.preset].embedding_bits
        recipe.embedding.default_to(bits=bits)
        recipe._rows_may_differ = by_row
        if place != self.target.embedding:
            self.target.embedding = place

    def data_sources(self) -> dict[str, Data]:
        """List the text that a run reads, by its key."""
        sources: dict[str, Data] = {"calibration.data": self.calibration}
        if self.evaluation.tokens:
            sources["evaluation.data"] = self.evaluation
        if self.evaluation.prompts:
            sources["evaluation.prompts"] = Data(data=self.evaluation.prompts)
        return sources
