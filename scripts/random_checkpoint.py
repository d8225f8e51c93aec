"""Write a checkpoint of any shape with random weights, a shard at a time.

python scripts/random_checkpoint.py llama-3.2-1b /tmp/1b
python scripts/random_checkpoint.py path/to/config.json /tmp/mine --layers 4
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import save_file

from qexport.checkpoint.layout import expected_shapes
from qexport.data.sources import data_files
from qexport.model.reading import read_spec, text_config

_SHARD_WEIGHTS = 1 << 28


def _llama(
    hidden: int, inner: int, layers: int, heads: int, kv: int, vocab: int, tied: bool
) -> Any:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
        "eos_token_id": 0,
    }


SHAPES = {
    "small": _llama(256, 768, 4, 4, 2, 4096, True),
    "smollm2-135m": _llama(576, 1536, 30, 9, 3, 49152, True),
    "llama-3.2-1b": _llama(2048, 8192, 16, 32, 8, 128256, True),
    "llama-3.2-3b": _llama(3072, 8192, 28, 24, 8, 128256, True),
    "llama-3.1-8b": _llama(4096, 14336, 32, 32, 8, 128256, False),
    "gemma-3-1b": _llama(1152, 6912, 26, 4, 1, 262144, True)
    | {"model_type": "gemma3_text", "sliding_window": 512},
}


def write_checkpoint(config: dict[str, Any], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    spec = read_spec(config)
    shards: list[dict[str, tuple[int, ...]]] = [{}]
    for name, shape in expected_shapes(spec).items():
        if sum(map(math.prod, shards[-1].values())) > _SHARD_WEIGHTS:
            shards.append({})
        shards[-1][name] = shape
    torch.manual_seed(0)
    index = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {name: _random(shape) for name, shape in shard.items()}
        for name, gain in tensors.items():
            # Gemma 4 does not scale its scores, and leaves that to the gain on its keys.
            if name.endswith("k_norm.weight") and spec.family.norms_values:
                gain *= len(gain) ** -0.5
        save_file(tensors, folder / file)
        index |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )
    write_tokenizer(folder, spec.vocab_size)
    (folder / "config.json").write_text(json.dumps(config))  # last: it marks the folder as whole
    return folder


def write_lora(config: dict[str, Any], rank: int, folder: Path) -> Path:
    """Write a random LoRA for every linear of the decoder."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {}
    for name, shape in expected_shapes(read_spec(config)).items():
        if name.endswith("_proj.weight"):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = _random((rank, shape[1]))
            tensors[f"{module}.lora_B.weight"] = _random((shape[0], rank))
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": 1}))
    return folder


def _random(shape: tuple[int, ...]) -> torch.Tensor:
    mean, spread = (1.0, 0.1) if len(shape) == 1 else (0.0, 0.7 * shape[1] ** -0.5)
    return torch.empty(shape, dtype=torch.bfloat16).normal_(mean, spread)


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    bytes_first = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = bytes_first(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=min(vocabulary, 4096),
        special_tokens=["</s>"],
        initial_alphabet=bytes_first.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(file) for file in data_files("builtin", "calibration")], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("shape", help=f"a config.json, or one of: {', '.join(SHAPES)}")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    args = parser.parse_args()
    chosen = SHAPES.get(args.shape) or json.loads(Path(args.shape).read_text())
    chosen = dict(text_config(chosen))
    layers = args.layers or chosen["num_hidden_layers"]
    if chosen.get("layer_types"):
        chosen["layer_types"] = chosen["layer_types"][:layers]
    write_checkpoint(chosen | {"num_hidden_layers": layers, "eos_token_id": 0}, args.folder)
