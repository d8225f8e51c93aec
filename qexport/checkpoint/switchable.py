"""Checks switchable adapters, which are not merged, so that the device can switch between them."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

from qexport.checkpoint.adapter import Adapter
from qexport.checkpoint.conversions import is_same
from qexport.checkpoint.layout import EMBEDDING_TENSOR, HEAD_TENSOR, layer_places
from qexport.checkpoint.tensors import StoredTensor
from qexport.errors import InputError
from qexport.model.spec import ModelSpec


@contextlib.contextmanager
def about(name: str) -> Iterator[None]:
    """Make errors that are raised in this context name the adapter's config key."""
    try:
        yield
    except InputError as error:
        key = f"model.adapters.{name}"
        message = str(error).replace("model.adapter", key, 1)
        raise InputError(message if key in message else f"{key}: {message}") from None


def cannot_switch(name: str, part: str) -> InputError:
    return InputError(
        f"model.adapters.{name}: its {part} differs from the base model's, and a device switches "
        "only the decoder's LoRA weights. Export it on its own, merged, with model.adapter."
    )


def with_room_for(spec: ModelSpec, adapters: Mapping[str, Adapter]) -> ModelSpec:
    """Give each linear the highest rank that any adapter has there."""
    for name, adapter in adapters.items():
        if adapter.spec.vocab_size != spec.vocab_size:
            raise cannot_switch(name, "embedding")
        for tensor in sorted(n for n in adapter.updates if not n.startswith("model.layers."))[-1:]:
            raise cannot_switch(name, _part(tensor))
        for update in (term for terms in adapter.updates.values() for term in terms):
            if vector := update.magnitude or update.bias:
                raise cannot_switch(name, vector.name)
    kinds = []
    for layer, kind in enumerate(spec.layer_kinds if adapters else ()):
        places, ranks = dict(layer_places(spec, layer)), []
        for linear in (name for name in kind.linears if name not in kind.owner(name).stacked):
            place = places[f"{linear}.weight"]
            updates = (adapter.updates.get(place.tensor, ()) for adapter in adapters.values())
            if rank := max(
                sum(u.rank for u in terms if u.touches(place.rows)) for terms in updates
            ):
                ranks.append((linear, rank))
        kinds.append(replace(kind, lora_ranks=tuple(ranks)))
    return replace(spec, layer_kinds=tuple(kinds) or spec.layer_kinds)


def refuse_replacements(name: str, adapter: Adapter, base: Mapping[str, StoredTensor]) -> None:
    """PEFT may save whole tensors beside a LoRA. That is harmless if they are still the base's."""
    for tensor, stored in sorted(adapter.replacements.items(), reverse=True):
        if not is_same(stored, base[tensor]):
            raise cannot_switch(name, _part(tensor))


def unchanged_faults(
    merged: Adapter | None, switchable: Mapping[str, Adapter], base: Mapping[str, StoredTensor]
) -> Iterator[str]:
    """Name the adapters that change nothing. `base` is empty if the weights are not yet read."""
    beneath = {**base, **merged.replacements} if merged and base else base
    checked = [("model.adapter", merged, base)] if merged else []
    checked += [(f"model.adapters.{name}", lora, beneath) for name, lora in switchable.items()]
    for key, adapter, tensors in checked:
        if adapter.changes_nothing(tensors):
            yield (
                f"{key} changes nothing: the exported model is the same with it as without. Check "
                "that it was saved after training, that its lora_alpha is not 0, and that it does "
                f"not train only an encoder that is left out. To export the base, remove {key}."
            )


def _part(tensor: str) -> str:
    return {EMBEDDING_TENSOR: "embedding", HEAD_TENSOR: "head"}.get(tensor, tensor)
