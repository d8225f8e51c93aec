"""Defines the `Sublayer` interface, through which the rest of qexport handles every sublayer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from torch import Tensor, nn

    from qexport.model.sublayers.modules import Weights


class Carry(Enum):
    """How a layer's input tensor is updated from one inference step to the next."""

    STEP = auto()  # the runtime creates it for each step, like the mask
    APPEND = auto()  # each step's output is appended to it, like a KV cache
    SLIDE = auto()  # a step outputs it followed by the new rows, and the last rows are kept
    REPLACE = auto()  # each step's output replaces it, like a recurrent state


class Axis(StrEnum):
    """A placeholder in a shape for a size that depends on the step."""

    TOKENS = auto()  # the step's new tokens
    PAST = auto()  # the tokens that a cache holds
    COLUMNS = auto()  # the tokens that a query is scored against


TOKEN_INPUT = "token_input"  # the input that holds a layer's slice of the per-layer embeddings
# The scale and zero point of a mask. It only selects tokens, so its range of [-128, 0] need not
# match the scores. Its scale is a power of two, so a runtime that truncates still maps 0 to the
# zero point.
MASK_ENCODING = (1 / 512, 65535)
FRACTION = (1 / 65535, 0)  # the scale and zero point of values from 0 to 1


@dataclass(frozen=True)
class TensorSpec:
    """Declares an input of a layer, other than the hidden state."""

    name: str
    shape: tuple[int | Axis, ...]
    carry: Carry
    # Genie's name for the tensor, as a template with {layer}, and the {prefix} and {mask} of the
    # layer's cache group. A tensor that is carried between steps has two ports, named with _in and
    # _out.
    port: str
    output: str = ""  # for a carried tensor, the name of the layer's output that updates it
    encoding: tuple[float, int] | None = None  # a fixed 16-bit scale and zero point
    float16: bool = False  # if true, it is not quantized
    # The earlier layer that this tensor is shared from. A `Carry.STEP` tensor is that layer's
    # `output`.
    kv_source_layer: int | None = None

    @property
    def is_state(self) -> bool:
        """Tell whether it is a recurrent state, which cannot be truncated or shared."""
        return self.carry in (Carry.SLIDE, Carry.REPLACE)

    @cached_property
    def axis(self) -> int:
        """Give the axis along which the tensor is appended to."""
        return self.shape.index(Axis.PAST)

    def input_shape(self, tokens: int, past: int, columns: int | None = None) -> tuple[int, ...]:
        sizes = {Axis.TOKENS: tokens, Axis.PAST: past, Axis.COLUMNS: columns or past + tokens}
        return tuple(sizes[size] if isinstance(size, Axis) else size for size in self.shape)

    def output_shape(self, tokens: int) -> tuple[int, ...]:
        shape = self.input_shape(tokens, past=tokens)
        return (*shape[:2], shape[2] + tokens, shape[3]) if self.carry is Carry.SLIDE else shape


@dataclass(frozen=True)
class Constant:
    """Declares a tensor of the checkpoint that belongs to no linear and no norm."""

    stored: str  # its name within a layer
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Neurons:
    """Names the linears of a sublayer that computes down(activation(gate(x)) * up(x)).

    Its neurons can be reordered, and a factor can move from a row of `up` to a column of `down`.
    """

    gate: str
    up: str
    down: str


@dataclass(frozen=True, kw_only=True)
class Sublayer(ABC):
    """One residual branch of a layer, which computes

        hidden + out_norm(output_projection(inner(norm(hidden))))

    Only its `input_projections` read the normalized residual stream, and only its
    `output_projections` write to it. Rotation and GPTQ need to know nothing more. The names of its
    modules must be unique within a layer.

    Hooks that belong to later stages are `functools.singledispatch` functions there, which do
    nothing unless a sublayer registers with them:

    - `scan_sublayer` and `round_cache` in quantize/scan.py
    - `transform_sublayer` in quantize/weights/rotation.py
    - `annotate_sublayer` in quantize/pt2e/quantizer.py
    - `rewrite_sublayer` in lower/split.py
    """

    name: ClassVar[str]  # in the report's sizes, and in the names of its two norms
    module: ClassVar[str]  # Hugging Face's module that holds its linears
    output_projection: ClassVar[str]
    scales_stream: ClassVar[bool] = False  # the sum is then multiplied by its `stream_gain`
    delicate: ClassVar[tuple[str, ...]] = ()  # linears that are 8-bit unless a rule names them
    neurons: ClassVar[Neurons | None] = None
    # How much KL an error in its input projections causes, relative to another sublayer's.
    input_sensitivity: ClassVar[float] = 1
    # The weight of the first token in GPTQ's Hessians, for the input projections and for the output
    # projection. It exceeds 1 because every later token of a decoder attends to that token.
    first_token_weights: ClassVar[tuple[float, float]] = (4.0, 4.0)

    hidden_size: int
    has_norm: bool
    has_out_norm: bool
    layer_norms: bool = False  # its norms are LayerNorms rather than RMSNorms
    # The residual branches off after its norm, through its `residual_gain`, as in BERT.
    is_post_norm: bool = False
    biases: tuple[str, ...] = ()  # the linears that have one

    @property
    @abstractmethod
    def linears(self) -> dict[str, tuple[int, int]]:
        """Give the [outputs, inputs] of each linear."""

    @property
    def output_projections(self) -> tuple[str, ...]:
        return (self.output_projection,)

    @property
    def input_projections(self) -> tuple[str, ...]:
        return tuple(name for name in self.linears if name not in self.output_projections)

    @property
    def stacked(self) -> dict[str, float]:
        """Give the linears that stack several experts, with the share of each that a token uses.

        `fold_constants` makes their weights.
        """
        return {}

    @property
    @abstractmethod
    def ops(self) -> int:
        """Estimate how many ops it lowers to, for the compiler's time and the binary's size."""

    @abstractmethod
    def inner(
        self, block: "nn.Module", x: "Tensor", tensors: Mapping[str, "Tensor"]
    ) -> tuple["Tensor", ...]:
        """Compute the output projection's input, and then each carried tensor's output.

        `x` is the normed stream, [1, 1, T, C]. `block` has the layer's linears, norms and `modules`
        under their names.
        """

    def branch(
        self, block: "nn.Module", x: "Tensor", tensors: Mapping[str, "Tensor"]
    ) -> tuple["Tensor", ...]:
        """Do as `inner` does, and apply the output projection."""
        inner, *carried = self.inner(block, x, tensors)
        return block.get_submodule(self.output_projection)(inner), *carried

    @property
    def inner_norms(self) -> dict[str, int]:
        """Give the size of each norm that `inner` applies."""
        return {}

    @property
    def constants(self) -> dict[str, Constant]:
        """Return its other weights, under the names that `fold_constants` expects."""
        return {}

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return ()

    @property
    def per_head_linears(self) -> dict[str, int]:
        """Return the head size of each linear that GPTQ should quantize head by head."""
        return {}

    def step_inputs(self, hidden: "Tensor") -> dict[str, "Tensor"]:
        """Make defaults for those of its `tensors` that follow from `hidden`, [1, 1, T, C]."""
        return {}

    def modules(self, mix_keys: bool) -> dict[str, Any]:
        """Build the torch modules that `inner` needs besides its linears and norms."""
        return {}

    def side_modules(self) -> dict[str, Any]:
        """Build any others that it needs if its output projection has a side linear."""
        return {}

    def interleaved_rows(self, linear: str) -> list[int] | None:
        """List a linear's rows, if the checkpoint interleaves them with another linear's."""
        return None

    def fold_constants(self, weights: "Weights") -> None:  # noqa: B027
        """Bring the checkpoint's weights into the form that `inner` expects, in place."""

    @property
    def norm(self) -> str:
        return f"{self.name}_norm"

    @property
    def out_norm(self) -> str:
        return f"{self.name}_out_norm"

    @property
    def residual_gain(self) -> str:
        return f"{self.name}_residual_gain"

    @property
    def stream_gain(self) -> str:
        return f"{self.name}_stream_gain"

    @property
    def norms(self) -> dict[str, int]:
        """Give the size of each norm that it has."""
        around = {self.norm: self.has_norm, self.out_norm: self.has_out_norm}
        return {name: self.hidden_size for name, has in around.items() if has} | self.inner_norms
