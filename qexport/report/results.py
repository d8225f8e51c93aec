"""The Report of a run: what `qexport.run` returns, `--json` prints and report.json holds."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic reads no other before Python 3.12


@dataclass(frozen=True)
class Stage:
    name: str
    wall_s: float
    cpu_s: float
    peak_rss_mb: float
    cached: bool
    items: int
    items_cached: int


@dataclass(frozen=True)
class Quality:
    """Scores the simulated quantized model against the float one."""

    float_ppl: float
    quantized_ppl: float
    kl: float
    top1: float
    tokens: int
    halves: tuple[float, ...] = ()  # the KL on two interleaved halves of the tokens, for `tune`


@dataclass(frozen=True)
class CallScore:
    """Counts over the prompts that expect a tool call. Each counts a subset of the one before."""

    total: int
    valid: int  # well formed, in the template's own format
    right_names: int
    right_arguments: int


@dataclass(frozen=True)
class TaskScore:
    """Counts over the prompts that have an expected answer."""

    total: int
    float_correct: int
    quantized_correct: int
    lost: int  # right in float, and wrong quantized
    changed: int  # not the same text as in float
    float_calls: CallScore | None = None
    quantized_calls: CallScore | None = None
    categories: dict[str, "TaskScore"] = field(default_factory=dict)

    @property
    def gained(self) -> int:
        """Count the answers that are wrong in float, and right quantized."""
        return self.quantized_correct - self.float_correct + self.lost

    @property
    def chance_of_fall(self) -> float:
        """Give the probability of losing so many, if a change were as often a gain (McNemar)."""
        changes = self.lost + self.gained
        return sum(math.comb(changes, n) for n in range(self.gained + 1)) / (1 << changes)


@dataclass(frozen=True)
class Rate:
    """Estimates how fast one runtime decodes while a conversation fits a context length."""

    runtime: str
    context_length: int
    tokens_per_s: float
    low_tokens_per_s: float
    high_tokens_per_s: float


@dataclass(frozen=True)
class Latency:
    """Estimates the time from a prompt of so many tokens to the first token of its answer."""

    prompt_tokens: int
    ms: float
    low_ms: float
    high_ms: float


@dataclass(frozen=True)
class Speed:
    """Estimates a chip's speed. The first figures are those of one runtime at a full context."""

    soc: str
    decode_tokens_per_s: float
    low_tokens_per_s: float
    high_tokens_per_s: float
    bytes_per_token: int
    device_memory_bytes: int
    estimate: bool = True
    runtime: str = "genie"
    # Of each runtime, at a short and a full context.
    rates: list[Rate] = field(default_factory=list)
    first_token: list[Latency] = field(default_factory=list)
    picture: Latency | None = None  # what the largest picture adds, to encode and to prefill


@dataclass(frozen=True)
class EmbedderSummary:
    """Describes an embedding model's bundle."""

    vector_size: int
    longest_text_tokens: int
    pooling: str
    prefixes: dict[str, str]
    time_per_text: dict[str, Latency]  # an estimate, for each chip that has published figures


@dataclass(frozen=True)
class Retrieval:
    """Scores a quantized embedding model against the float one."""

    worst_cosine: float
    mean_cosine: float
    top_ten: float  # the share of the queries' ten best passages that stay among them
    queries: int
    passages: int
    min_cosine: float
    min_top_ten: float


@dataclass(frozen=True)
class TreeScore:
    """Measures one tree of guesses in speculative decoding."""

    branches: list[int]
    step_length: int
    tokens_per_step: float
    step_cost: float  # its time on the cycle simulator, against that of a step of one token
    speed_up: float


@dataclass(frozen=True)
class Speculation(TreeScore):
    """Describes the fastest tree, and what it was trained and measured on."""

    used: bool  # or else it gains too little, and the bundle has the basic dialog
    prompts: int  # for training and held out
    user_prompts: int  # of those
    looping_answers: int  # which were left out
    training_tokens: int
    held_out_tokens: int
    trees: list[TreeScore]


CallVerdict = Literal["no call", "malformed", "wrong name", "wrong arguments", "right"]


class Answer(TypedDict):
    prompt: str
    float: str
    quantized: str
    number: NotRequired[int]  # in the file, from 1
    id: NotRequired[str | None]
    category: NotRequired[str | None]
    expected: NotRequired[str | None]
    float_correct: NotRequired[bool | None]
    quantized_correct: NotRequired[bool | None]
    float_call: NotRequired[CallVerdict]
    quantized_call: NotRequired[CallVerdict]
    pictures: NotRequired[list[str]]  # small copies, as data URLs
    baseline: NotRequired[str]  # the quantized answer of evaluation.baseline's run
    baseline_correct: NotRequired[bool | None]


def is_lost(answer: Answer) -> bool:
    return bool(answer.get("float_correct") and not answer.get("quantized_correct"))


def got_worse(answer: Answer) -> bool:
    return bool(answer.get("baseline_correct") and not answer.get("quantized_correct"))


def urgency(answer: Answer) -> tuple[bool, ...]:
    """Give a sort key: answers worse than the baseline's come first, then lost, then changed."""
    return not got_worse(answer), not is_lost(answer), not is_changed(answer)


def is_changed(answer: Answer) -> bool:
    return answer["float"] != answer["quantized"]


@dataclass(frozen=True)
class Scores:
    """Scores one switchable adapter. The Report's fields of these names are the base model's."""

    quality: Quality | None
    full_context: Quality | None
    assistant: Quality | None
    task: TaskScore | None
    answers: list[Answer]
    on_answers: Quality | None = None


@dataclass(frozen=True)
class GraphCheck:
    """Compares a graph with the simulation, at the output that is closest to failing."""

    soc: str
    graph: str
    tensor: str
    sqnr_db: float
    min_db: float
    ran: Literal["on the emulator", "alone on the emulator", "on the CPU"] = "on the emulator"
    # If the graph did not run whole on the emulator, those of its blocks that ran there alone.
    alone: list[str] | None = None

    @property
    def margin_db(self) -> float:
        return self.sqnr_db - self.min_db

    @property
    def passed(self) -> bool:
        return self.sqnr_db >= self.min_db


@dataclass(frozen=True)
class GenieCheck:
    """Compares a conversation in Genie, from the bundle's own files, with the simulation."""

    soc: str
    turns: int
    sqnr_db: float  # of the logits, in the worse turn
    min_db: float
    fault: str | None  # how Genie's text or tokens differ from the simulation's, if they do

    @property
    def passed(self) -> bool:
        return not self.fault and self.sqnr_db >= self.min_db


@dataclass(frozen=True)
class FloatCheck:
    """Names the part of our float model that agrees least with transformers'."""

    part: str
    sqnr_db: float
    min_db: float

    @property
    def passed(self) -> bool:
        return self.sqnr_db >= self.min_db


TensorKind = Literal["weight", "activation", "cache"]


@dataclass(frozen=True)
class TensorError:
    """The KL that quantizing one tensor causes by itself."""

    name: str
    layer: int | None
    kl: float
    kind: TensorKind
    bits: int
    clipped: bool = False  # most of it comes from values beyond the calibrated range


@dataclass(frozen=True)
class KindError:
    """The summed KL of all tensors of one kind, such as the key cache."""

    name: str
    bits: int
    kl: float


@dataclass(frozen=True)
class Candidate:
    """Describes one recipe that `tune` tried."""

    quantizer: dict[str, Any]
    average_bits: float  # of the decoder's linears
    head_bits: int
    kv_cache_bits: int
    bytes: int  # of the first chip's bundle; this and the next two are estimates
    bytes_per_token: int
    tokens_per_s: float | None
    kl: float | None
    task: TaskScore | None
    passed: bool
    failed: list[str]  # the names of the gates
    chosen: bool = False


@dataclass
class Bundle:
    soc: str
    htp_arch: int
    vtcm_mb: int | None
    output: str
    written: bool = False
    bytes: int = 0
    error: str | None = None
    platform: str = "android"
    estimated_bytes: int = 0
    device_memory_bytes: int = 0
    runtimes: list[str] = field(default_factory=list)
    runs_in_genie: bool = True  # unless its graphs are for GenieX alone


@dataclass
class Report:
    model: str
    preset: str
    log: str | None = None
    error: str | None = None
    exit_code: int = 0
    started: float = 0.0  # seconds since the epoch, which also tell one run from another
    wall_s: float = 0.0
    work_s: float = 0.0  # the CPU time of all stages
    critical_path_s: float = 0.0  # of that, the longest chain of work that cannot run together
    peak_rss_mb: float = 0.0
    stages: list[Stage] = field(default_factory=list)
    float_check: FloatCheck | None = None
    cache_kl: float | None = None  # of an 8-bit KV cache alone, if calibration chose its width
    quality: Quality | None = None
    full_context: Quality | None = None
    assistant: Quality | None = None  # over the assistant's tokens alone
    on_answers: Quality | None = None  # over the float model's answers to the task
    pictures: Quality | None = None  # over the answers about held-out pictures
    max_kl: float | None = None
    # In an average layer of a mixture, the share of tokens whose experts are not all float's.
    other_experts: float | None = None
    embedder: EmbedderSummary | None = None  # for an embedding model, as is the next
    retrieval: Retrieval | None = None
    task: TaskScore | None = None
    max_lost: int | None = None
    min_correct: float | None = None  # as a share of the task
    max_fall: float | None = None  # the allowed drop in accuracy from the float model's
    category_risk: float | None = None  # that chance alone makes some category fail
    tensors: list[TensorError] = field(default_factory=list)  # the worst, if a gate failed
    kinds: list[KindError] = field(default_factory=list)  # and the sums over all tensors
    adapters: dict[str, Scores] = field(default_factory=dict)
    regressions: list[str] | None = None  # against evaluation.baseline; None without one
    speed: list[Speed] = field(default_factory=list)  # for the chips with published figures
    speculation: Speculation | None = None
    verification: list[GraphCheck] = field(default_factory=list)
    in_genie: list[GenieCheck] = field(default_factory=list)
    bundles: list[Bundle] = field(default_factory=list)
    qairt: str | None = None
    least_qairt: str | None = None  # the oldest release that runs the bundles rightly
    warnings: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)  # with every default resolved
    scored_on: dict[str, str] = field(default_factory=dict)  # digests: text, prompts, weights
    until: str = "package"
    page: str | None = None  # report.html
    # For report.html; docs/bundle.md describes each.
    layers: list[dict[str, float]] = field(default_factory=list)
    modules: dict[str, float] = field(default_factory=dict)
    predictions: list[dict[str, Any]] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)  # only in the report of `tune`
    evaluation_seconds: dict[str, float] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    timeline: list[tuple[str, float, float]] = field(default_factory=list)
    memory: list[tuple[float, float]] = field(default_factory=list)
    trace: list[dict[str, Any]] = field(default_factory=list)  # for trace.json alone

    def by_adapter(self) -> dict[str, "Report"]:
        """Give this report with each adapter's scores, by label prefix; the base's is empty."""
        adapted = {
            f"{name}: ": replace(self, **vars(scores)) for name, scores in self.adapters.items()
        }
        return {"": self} | adapted

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(replace(self, trace=[]))
        del fields["trace"]
        return fields


def decibels(error: float) -> float:
    """Give the signal-to-noise ratio of a relative squared error."""
    return -10 * math.log10(max(error, 1e-12))
