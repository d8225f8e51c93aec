"""Reads the widths of a pruned model's layers from the shapes of its tensors."""

from collections.abc import Mapping
from dataclasses import replace

from qexport.checkpoint.layout import stored_module
from qexport.checkpoint.names import model_name
from qexport.checkpoint.tensors import FLOAT_BYTES, StoredTensor
from qexport.errors import InputError
from qexport.model.spec import ModelSpec
from qexport.model.sublayers.attention import Attention
from qexport.model.sublayers.declarations import Sublayer
from qexport.model.sublayers.gated_mlp import GatedMlp

# The tensors that have a row for each of a linear's outputs, float or quantized.
_MATRICES = ("weight", "weight_packed", "_weight_qdata")


class Widths:
    """Reads the sizes of a layer's linears. Each is None where the tensors do not tell."""

    def __init__(self, spec: ModelSpec, tensors: Mapping[str, StoredTensor]) -> None:
        self._spec = spec
        self._tensors = {
            model_name(name): tensor
            for name, tensor in tensors.items()
            # bitsandbytes flattens a weight into one column
            if len(tensor.shape) == 2 and (tensor.dtype, tensor.shape[1]) != ("U8", 1)
        }

    def mlp(self, layer: int) -> int | None:
        has_one = "gate_proj" in self._spec.layer_kinds[layer].linears
        return self._share(layer, "gate_proj") if has_one else None

    def queries(self, layer: int) -> int | None:
        """Count the channels of all query heads."""
        if "v_proj" not in stored_module(self._spec, layer, "q_proj")[1]:
            return self._share(layer, "q_proj")
        output = self._tensors.get(f"{stored_module(self._spec, layer, 'o_proj')[0]}.weight")
        return output.shape[1] if output and output.dtype in FLOAT_BYTES else None

    def keys(self, layer: int) -> int | None:
        """Count the channels of all key heads."""
        module, parts = stored_module(self._spec, layer, "k_proj")
        outputs, queries = self._outputs(module), self.queries(layer)
        if len(parts) == 1:
            return outputs
        return (outputs - queries) // 2 if outputs and queries else None

    def _share(self, layer: int, linear: str) -> int | None:
        """Count a linear's outputs, where all that are stacked in its module are of one size."""
        module, parts = stored_module(self._spec, layer, linear)
        outputs = self._outputs(module)
        return outputs and outputs // len(parts)

    def _outputs(self, module: str) -> int | None:
        for kind in _MATRICES:
            if matrix := self._tensors.get(f"{module}.{kind}"):
                return matrix.shape[0]
        # GPTQ's and AWQ's layouts differ in the order of the axes. The shorter one counts groups.
        scales = self._tensors.get(f"{module}.scales")
        return max(scales.shape) if scales else None


def with_stored_widths(spec: ModelSpec, headers: Mapping[str, StoredTensor]) -> ModelSpec:
    """Give each layer the MLP width and the number of query heads that its tensors have.

    This is for sizes that differ between layers. Where all layers agree with each other and not
    with config.json, the config is stale, and `refuse_stale_config` says how.
    """
    widths = Widths(spec, headers)
    stored = [
        [_as_stored(sublayer, layer, widths) for sublayer in kind.sublayers]
        for layer, kind in enumerate(spec.layer_kinds)
    ]
    mlps = [each for layer in stored for each in layer if isinstance(each, GatedMlp)]
    attentions = [each for layer in stored for each in layer if isinstance(each, Attention)]
    uneven: list[type[Sublayer]] = []
    if len({mlp.inner_size for mlp in mlps}) > 1:
        uneven.append(GatedMlp)
        spec = replace(spec, intermediate_size=max(mlp.inner_size for mlp in mlps))
    if len(counts := sorted({each.kv_heads for each in attentions})) > 1:
        raise InputError(
            f"This model's layers have from {counts[0]} to {counts[-1]} KV heads. Genie answers "
            "wrongly unless all layers have the same number. Prune every layer to one number of "
            "KV heads, or set the pruned heads' columns of o_proj to zero and keep their rows."
        )
    if len({each.heads for each in attentions}) > 1:
        uneven.append(Attention)
        spec = replace(spec, num_attention_heads=max(each.heads for each in attentions))
    kinds = []
    for layer, kind in enumerate(spec.layer_kinds):
        pairs = zip(kind.sublayers, stored[layer], strict=True)
        chosen = tuple(new if type(new) in uneven else old for old, new in pairs)
        kinds.append(replace(kind, sublayers=chosen))
        if (attention := kinds[-1].find(Attention)) and attention.heads % attention.kv_heads:
            raise InputError(
                f"Layer {layer} has {attention.heads} query heads for {attention.kv_heads} KV "
                "heads, and its tensors do not say which belong together. Prune the same number "
                "of query heads from each group."
            )
    return replace(spec, layer_kinds=tuple(kinds))


def _as_stored(sublayer: Sublayer, layer: int, widths: Widths) -> Sublayer:
    """Resize a sublayer to its tensors. Heads keep their size, since all layers share RoPE."""
    if isinstance(sublayer, GatedMlp):
        return replace(sublayer, inner_size=widths.mlp(layer) or sublayer.inner_size)
    if isinstance(sublayer, Attention):
        source = layer if sublayer.kv_source_layer is None else sublayer.kv_source_layer
        queries, keys, size = widths.queries(layer), widths.keys(source), sublayer.head_dim
        if queries and keys and keys > 0 and not (queries % size or keys % size):
            return replace(sublayer, heads=queries // size, kv_heads=keys // size)
    return sublayer
