"""Runs a block's matrix products on the fastest kernel, and can record its linears.

torch's own matrix product is MKL's, which leaves an AMD processor's AVX-512 unused, and so reaches
half the rate of the oneDNN that torch also ships. With AVX2 alone it is a tenth faster than oneDNN,
but not for a very wide output, and numpy's OpenBLAS is up to a fifth faster than both for a large
weight. On Intel's processors MKL is the fastest, by most for attention.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_VECTORS = torch.backends.cpu.get_cpu_capability()
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and _VECTORS in ("AVX2", "AVX512")
_IS_INTEL = "Intel" in str(torch.cpu.get_capabilities().get("cpu_name"))
_HAS_BFLOAT16 = _HAS_ONEDNN and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
# Where calibration gains from products of bytes. With bfloat16 it has a finer shortcut.
SUITS_BYTES = _HAS_ONEDNN and not _HAS_BFLOAT16
_FEWEST_PRODUCTS = 1 << 24  # below this, oneDNN takes longer to set up than to multiply
_FEWEST_OUTPUTS = 4096 if _VECTORS == "AVX2" else 0
_SUITS_OPENBLAS = _VECTORS == "AVX2" and not _IS_INTEL
_NARROWEST_FOR_OPENBLAS = 512


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, without gradients."""
    # A child gives OpenBLAS one thread, so that its idle ones cannot spin beside torch's.
    is_wide = min(weight.shape) >= _NARROWEST_FOR_OPENBLAS
    if _SUITS_OPENBLAS and is_wide and x.is_cpu and torch.get_num_threads() == 1:
        rows, matrix = (tensor.detach().contiguous().numpy() for tensor in (x, weight))
        product = rows.reshape(-1, x.shape[-1]) @ matrix.T
        return torch.from_numpy(product).view(*x.shape[:-1], len(weight))
    is_large = x.numel() * len(weight) >= _FEWEST_PRODUCTS and len(weight) >= _FEWEST_OUTPUTS
    suits_mkl = _IS_INTEL and x.dtype == torch.float32
    if suits_mkl or not (_HAS_ONEDNN and x.is_cpu and is_large):
        return functional.linear(x, weight)
    return _onednn_linear(x, weight.contiguous())


def _onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(
        x.contiguous(), weight, None, "none", [], ""
    )
    return product


def rough_linear(x: Tensor, weight: Tensor) -> Tensor:
    """The same, in bfloat16 where the processor does that twice as fast.

    Its error of 50 dB cannot move a range or a Hessian. It is for calibration, and never a score.
    """
    if x.numel() * len(weight) < _FEWEST_PRODUCTS:
        return linear(x.float(), weight.float())
    return linear(rough_operand(x), rough_operand(weight)).float()


def rough_operand(x: Tensor) -> Tensor:
    """As `rough_linear` will read it, for a tensor that is in many products."""
    return x.bfloat16() if _HAS_BFLOAT16 and x.is_cpu else x


class RoughLinears:
    """`rough_linear` for weights that no longer change: each is converted and packed only once."""

    def __init__(self) -> None:
        self._packed: dict[Tensor, Tensor] = {}

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        if not (_HAS_BFLOAT16 and x.is_cpu) or x.numel() * len(weight) < _FEWEST_PRODUCTS:
            return rough_linear(x, weight)
        if weight not in self._packed:
            self._packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16())
        return _onednn_linear(x.bfloat16(), self._packed[weight]).float()


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Of a group's queries and one head's cache, or any other pair."""
    if right.shape[:-2] != (1, 1) or left.numel() * right.shape[-1] < _FEWEST_PRODUCTS:
        return torch.matmul(left, right)
    return linear(left, right[0, 0].T)


class FastLinears(TorchFunctionMode):
    """While it is entered, this thread's linears run through `kernel`, in a module or a graph.

    Those whose weight is in `recorded` leave their input and their product under its name.
    """

    def __init__(
        self,
        kernel: Callable[[Tensor, Tensor], Tensor],
        recorded: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self._kernel = kernel
        self._names = {weight.data_ptr(): name for name, weight in (recorded or {}).items()}
        self.inputs: dict[str, Tensor] = {}
        self.products: dict[str, Tensor] = {}

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function in (Tensor.matmul, torch.ops.aten.matmul.default):
            return matmul(*args)
        is_linear = function is functional.linear or function is torch.ops.aten.linear.default
        if not is_linear or kwargs or len(args) != 2:
            return function(*args, **kwargs or {})
        x, weight = args
        product = self._kernel(x, weight)
        if name := self._names.get(weight.data_ptr()):
            self.inputs[name], self.products[name] = x, product
        return product
