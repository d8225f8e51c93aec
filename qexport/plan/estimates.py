"""Estimates sizes, memory and compile time from a model's shape."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qexport import host
from qexport.config.recipe import Recipe
from qexport.config.rules import Module, linear_modules
from qexport.config.schema import Config
from qexport.data.speculation_prompts import HELD_OUT
from qexport.data.windows import calibration_pool
from qexport.genie.interface import Role, Variant, layer_cache
from qexport.model.network import BlockKind, BlockSpec
from qexport.model.spec import HEAD, ModelSpec

MIB = 1 << 20
SAMPLE_SPARE_MEMORY = 1024 * MIB  # for the sample answer's layers, since compiles run beside it
VERIFIED_HEAD_ROWS = 4096  # of the head, in the prefill graph that stands for it on the emulator

# Fitted to QAIRT 2.50 and 2.51, on models from 1M to 8B parameters.
_GRAPH_BYTES = 24_000
_OP_BYTES = 600
_TILE_BYTES = 40
_COMPILER_MEMORY = 300 * MIB
_COPIES, _HEAD_COPIES = (1.0, 3.7), (1.5, 3.0)  # of the weights in memory: once, and for each graph
_MEMORY_PER_TILE = 6000
_HEAD_ROWS_PER_OP = 192  # the head is one op, but the compiler takes as long as for many
_ANSWERING_SLOTS, _TRAINING_ROWS = 2048, 256  # of one pack, in speculative decoding's training
_TORCH_MEMORY = 700 * MIB
_TOKENIZER_MEMORY, _MEMORY_PER_TOKEN = 400 * MIB, 160
_PHOTO_MEMORY, _MOST_PAGE_MEMORY, _MOST_PICTURE_TASK_TOKENS = 400 * MIB, 1024 * MIB, 1 << 20


@dataclass(frozen=True, slots=True)
class BlockSize:
    """The embedding, a layer or the head."""

    kind: BlockKind
    parameters: int
    bytes: int  # as stored
    worst_bytes: int  # if mixed precision widens all of it
    ops: int

    @property
    def compile_cost(self) -> int:
        """Give a block's cost in weights.

        A table is only copied, so each byte costs a third of one.
        """
        return self.bytes // 3 if self.kind is BlockKind.EMBEDDING else self.parameters


Sizes = dict[BlockSpec, BlockSize]


def stored_bytes(module: Module, bits: float) -> int:
    rows, columns = module.shape
    block_size = module.format.block_size
    block_scales = rows * columns // block_size if block_size else 0
    return int(module.size * bits / 8) + block_scales + 8 * rows


def block_sizes(spec: ModelSpec, config: Config) -> Sizes:
    recipe = config.quantizer
    modules = linear_modules(spec, recipe)
    head = modules.pop(HEAD)
    mean = sum(m.format.bits * m.size for m in modules.values()) / sum(
        m.size for m in modules.values()
    )
    extra = max((recipe.average_bits or 0) - mean, 0)
    table = head.size * recipe.embedding.bits // 8
    sizes = [BlockSize(BlockKind.EMBEDDING, head.size, table, table, 2)]
    for layer, kind in enumerate(spec.layer_kinds):
        linears = [modules[spec.module_name(layer, linear)] for linear in kind.linears]
        stored = sum(stored_bytes(m, m.format.bits + extra) for m in linears)
        worst = sum(stored_bytes(m, 8) for m in linears) if extra else stored
        ops = sum(sublayer.ops for sublayer in kind.sublayers) + 4 * len(kind.lora_ranks)
        sizes.append(BlockSize(BlockKind.LAYER, kind.parameters, stored, worst, ops))
    stored = stored_bytes(head, head.format.bits)
    ops = max(spec.vocab_size // _HEAD_ROWS_PER_OP, 4)
    sizes.append(BlockSize(BlockKind.HEAD, head.size, stored, stored, ops))
    return dict(zip(spec.blocks, sizes, strict=True))


def token_table_bytes(spec: ModelSpec, recipe: Recipe) -> int:
    return spec.vocab_size * spec.token_table_width * recipe.embedding.bits // 8


def component_bytes(spec: ModelSpec, recipe: Recipe) -> dict[str, int]:
    table = spec.vocab_size * spec.hidden_size * recipe.embedding.bits // 8
    sizes, modules = Counter(embedding=table), linear_modules(spec, recipe)
    for layer, kind in enumerate(spec.layer_kinds):
        for linear in kind.linears:
            module = modules[spec.module_name(layer, linear)]
            sizes[kind.owner(linear).name] += stored_bytes(module, module.format.bits)
    sizes["embedding"] += token_table_bytes(spec, recipe)
    return dict(sizes, head=stored_bytes(modules[HEAD], modules[HEAD].format.bits))


def _mean_columns(spec: ModelSpec, variant: Variant) -> float:
    """Give the length of a layer's KV cache, averaged over the layers."""
    if not variant.sliding_slots and not variant.short_caches:
        return variant.context
    layers = range(spec.num_hidden_layers)
    return sum(layer_cache(spec, variant, layer)[1] for layer in layers) / len(layers)


def lora_values(spec: ModelSpec) -> int:
    """Count the values that one switchable adapter sets."""
    layers = range(spec.num_hidden_layers)
    return sum(math.prod(shape) for layer in layers for shape in spec.lora_shapes(layer).values())


def _tiles(spec: ModelSpec, block: BlockSize, variant: Variant) -> float:
    """Estimate how many pieces the compiler cuts a block's work into."""
    if block.kind is not BlockKind.LAYER:
        return block.parameters / 32768 if block.kind is BlockKind.HEAD else 0
    rows = max(variant.tokens, 16)
    columns = _mean_columns(spec, variant)
    scores = spec.num_attention_heads * rows * columns
    cache = spec.num_key_value_heads * spec.head_dim * columns
    activations = rows * (spec.intermediate_size + 3 * spec.hidden_size)
    return block.parameters / 32768 + (scores + cache + activations) / 4096


def binary_bytes(
    spec: ModelSpec, blocks: Sequence[BlockSize], variants: Sequence[Variant], worst: bool = False
) -> int:
    code = sum(
        block.ops * _OP_BYTES + _tiles(spec, block, variant) * _TILE_BYTES
        for block in blocks
        for variant in variants
    )
    weights = sum(block.worst_bytes if worst else block.bytes for block in blocks)
    return int(weights + code + _GRAPH_BYTES * len(variants))


def compile_memory(
    spec: ModelSpec, blocks: Sequence[BlockSize], variants: Sequence[Variant]
) -> int:
    tiles = sum(_tiles(spec, block, variant) for block in blocks for variant in variants)

    def copies(block: BlockSize) -> float:
        is_8_bit_head = block.kind is BlockKind.HEAD and block.bytes >= block.parameters
        once, per_graph = _HEAD_COPIES if is_8_bit_head else _COPIES
        return once + per_graph * len(variants)

    weights = sum(block.worst_bytes * copies(block) for block in blocks)
    return int(_COMPILER_MEMORY + weights + tiles * _MEMORY_PER_TILE)


def compile_seconds(blocks: Sequence[BlockSize], graphs: int) -> float:
    """Estimate a block's compile time.

    With `verify_seconds`, this decides where splits are cut, and so changes existing configs'
    graphs.
    """
    return 1 + graphs * sum(block.ops * 0.0056 + block.compile_cost * 5e-8 for block in blocks)


def verify_seconds(
    spec: ModelSpec, blocks: Sequence[BlockSize], variants: Sequence[Variant], full: bool = True
) -> float:
    """Estimate the emulator's time.

    It does each multiplication in turn, and for at least 16 rows.
    """
    linears = sum(block.parameters for block in blocks if block.kind is not BlockKind.EMBEDDING)
    layers, products = sum(block.kind is BlockKind.LAYER for block in blocks), 0
    for variant in variants:
        attention = 2 * layers * spec.num_attention_heads * spec.head_dim * variant.context
        steps = 2 if full and variant.tokens == 1 else 1
        products += steps * max(variant.tokens, 16) * (linears + attention)
    return 2.1e-9 * products


def size_alone(spec: ModelSpec, block: BlockSize) -> BlockSize:
    """Give the size of a block as verification compiles it alone."""
    share = min(VERIFIED_HEAD_ROWS / spec.vocab_size, 1) if block.kind is BlockKind.HEAD else 1
    sizes = block.parameters, block.bytes, block.worst_bytes, block.ops
    return BlockSize(block.kind, *(math.ceil(size * share) for size in sizes))


def cpu_check_memory(spec: ModelSpec, blocks: Sequence[BlockSize], variant: Variant) -> int:
    """Estimate the bytes of running a lowered graph on the CPU, a block's weights in float32."""
    logits = 24 * variant.tokens * spec.vocab_size
    caches = 4 * len(blocks) * spec.num_key_value_heads * spec.head_dim * variant.context
    weights = sum(block.worst_bytes for block in blocks) + 4 * max(b.parameters for b in blocks)
    return _COMPILER_MEMORY + weights + logits + caches


def load_memory(spec: ModelSpec, config: Config) -> int:
    """Estimate the bytes of the tokenizer, of the text as lists of tokens, and of one photo."""
    tokens = calibration_pool(config.calibration) + config.evaluation.tokens
    prompts = Path(config.evaluation.prompts or "")
    size = prompts.stat().st_size if prompts.is_file() else 0
    if not spec.vision:
        return _TOKENIZER_MEMORY + _MEMORY_PER_TOKEN * (tokens + size // 3)
    # A large task file is mostly its pictures. Those are read one at a time, except that one
    # page of a Parquet file may hold them all.
    tokens += min(size // 3, _MOST_PICTURE_TASK_TOKENS)
    page = min(2 * size, _MOST_PAGE_MEMORY) if prompts.suffix.lower() == ".parquet" else 0
    return _TOKENIZER_MEMORY + _MEMORY_PER_TOKEN * tokens + _PHOTO_MEMORY + page


def _window_memory(spec: ModelSpec, length: int) -> int:
    """Estimate the activations and attention scores of the windows that run side by side."""
    widest = max(spec.intermediate_size, spec.hidden_size)
    return 4 * length * (6 * widest + 4 * length) * min(host.threads(), host.ESTIMATED_PARTS)


def quantize_memory(spec: ModelSpec, config: Config) -> int:
    """Estimate the peak of calibration or evaluation, whichever is higher."""
    recipe, table = config.quantizer, spec.vocab_size * spec.hidden_size
    layer, widest = 4 * spec.layer_parameters, max(spec.intermediate_size, spec.hidden_size)
    calibrate = 2 * layer + _window_memory(spec, config.calibration.sequence_length)
    if recipe.rounding == "gptq" or recipe.average_bits:
        calibrate += 2 * layer + 16 * widest**2 + 768 * MIB
    tables = table * max(2 * recipe.embedding.bits // 8, 3)
    return max(_TORCH_MEMORY + max(calibrate, tables), evaluate_memory(spec, config))


def evaluate_memory(spec: ModelSpec, config: Config) -> int:
    """Estimate the bytes of either side's evaluation, with one layer in memory."""
    window = _window_memory(spec, config.evaluation.sequence_length)
    context = config.target.context_lengths[-1] if config.evaluation.tokens else 0
    layer = 8 * spec.layer_parameters + 4 * context * (4 * spec.hidden_size + 8 * 512)
    table = spec.vocab_size * spec.hidden_size
    tables = table * config.quantizer.embedding.bits // 8
    return _TORCH_MEMORY + tables + max(layer + max(window, 384 * MIB), 2 * table)


def explain_memory(spec: ModelSpec, config: Config) -> int:
    """Estimate the bytes of `explain`, which holds a layer exact, rounded and as integers."""
    return evaluate_memory(spec, config) + spec.layer_parameters


def float_check_memory(spec: ModelSpec) -> int:
    return _TORCH_MEMORY + 6 * spec.layer_parameters


def answers_memory(spec: ModelSpec) -> int:
    """Estimate what answering can put to use besides: the whole model in float32, and the KV
    caches.
    """
    parameters = (
        sum(kind.parameters for kind in spec.layer_kinds) + spec.vocab_size * spec.hidden_size
    )
    return 4 * parameters + 1024 * MIB


def speculation_memory(spec: ModelSpec, config: Config) -> tuple[int, int]:
    """Estimate the least bytes of training the forecast, and those of each layer that it keeps.

    Answering holds the KV caches of a few packs of prompts, and training the head and its logits.
    """
    cache = sum(math.prod(t.input_shape(0, 1)) for kind in spec.layer_kinds for t in kind.carried)
    parts = min(host.threads(), host.ESTIMATED_PARTS)
    answering = 4 * cache * _ANSWERING_SLOTS * parts
    training = 2 * spec.vocab_size * (4 * spec.hidden_size + 20 * _TRAINING_ROWS)
    activations = 40 * _TRAINING_ROWS * (spec.intermediate_size + 3 * spec.hidden_size)
    least = evaluate_memory(spec, config) + max(answering, training)
    return least, 4 * spec.layer_parameters + activations


def speculation_bytes(spec: ModelSpec, config: Config) -> int:
    """Estimate the disk that the KV caches of the training's answers take until it ends."""
    answers = (config.target.speculation_prompts + HELD_OUT) * config.target.speculation
    return answers * kv_cache_bytes(spec, config, Variant(Role.DECODE, 1, _TRAINING_ROWS))


def trial_memory(spec: ModelSpec, layer: BlockSize, variant: Variant) -> int:
    """Estimate the bytes of a trial compile, beside the process that made the layer."""
    return _TORCH_MEMORY + 4 * layer.parameters + compile_memory(spec, [layer], [variant])


def kv_cache_bytes(spec: ModelSpec, config: Config, variant: Variant) -> int:
    """Count the bytes of the KV caches, and of any states."""
    return sum(
        math.prod(tensor.input_shape(0, past=layer_cache(spec, variant, layer)[1]))
        * (2 if tensor.is_state else config.quantizer.kv_cache.width // 8)
        for layer, kind in enumerate(spec.layer_kinds)
        for tensor in kind.carried
        if tensor.kv_source_layer is None
    )


def activation_bytes(spec: ModelSpec, config: Config) -> int:
    """Estimate what calibration keeps on disk: a layer's inputs and outputs, and GPTQ's steps
    between.
    """
    copies = 10 if config.quantizer.rounding == "gptq" else 2
    copies += 2 * len(config.model.adapters)
    return 4 * copies * config.calibration.tokens * spec.hidden_size
