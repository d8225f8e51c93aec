"""The KL and the bits a weight of llama.cpp's formats, on the windows that accuracy.py scores.

python scripts/llama_cpp.py wikitext.txt code.txt --model HuggingFaceTB/SmolLM2-360M-Instruct

It needs llama.cpp's `llama-quantize` on the PATH, and `pip install gguf`. That program rounds the
weights, and transformers then runs them, with all else in float32. `--imatrix` takes the importance
matrix that `llama-imatrix` wrote for the model.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import gguf
import torch
import transformers
from measure import export, print_row
from torch import Tensor

from qexport.data.prepared import Texts
from qexport.kernels.matmul import linear

FORMATS = ("Q8_0", "Q4_K_M", "Q4_0")
# llama-quantize picks a tensor's format by its name and layer. Granite fuses its gate and up.
_ROLES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "gate_up_proj": "ffn_up",
    "input_linear": "ffn_up",
    "down_proj": "ffn_down",
    "output_linear": "ffn_down",
    "embed_tokens": "token_embd",
    "lm_head": "output",
}
Windows = Sequence[Sequence[int]]


def matrices(model: torch.nn.Module) -> dict[str, Tensor]:
    """Give the model's matrices by their names in a GGUF file."""
    found = {}
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and "router" not in name:  # llama.cpp leaves a router in float
            block = "".join(f"blk.{layer}." for layer in re.findall(r"layers\.(\d+)", name))
            role = _ROLES[name.removesuffix(".weight").rpartition(".")[2]]
            found[f"{block}{role}.weight"] = weight.flatten(0, -2)
    return found


def write_gguf(
    config: transformers.PreTrainedConfig, weights: Mapping[str, Tensor], file: Path
) -> None:
    """Write as much of a GGUF file as llama-quantize reads."""
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for name, weight in weights.items():
        writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load_rounded(weights: Mapping[str, Tensor], source: Path, form: str, imatrix: str) -> float:
    """Put a format's values into `weights`, and give the bits a weight of the layers' linears."""
    file, bits, count = source.with_name("rounded.gguf"), 0, 0
    flags = ["--imatrix", imatrix] if imatrix else []
    subprocess.run(["llama-quantize", *flags, source, file, form], check=True, capture_output=True)
    for tensor in gguf.GGUFReader(file).tensors:
        weights[tensor.name].copy_(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
        if tensor.name.startswith("blk."):
            bits, count = bits + 8 * int(tensor.n_bytes), count + int(tensor.n_elements)
    return bits / count


def scored_windows(args: argparse.Namespace, text: str, work: Path) -> Windows:
    settings = {"model.id": args.model, "evaluation.data": text, "evaluation.tokens": args.tokens}
    with tempfile.TemporaryDirectory(dir=work) as folder:
        export(Path(folder), settings | {"target.context_length": 512}, "--until=load")
        (entry,) = Path(folder, "cache", "entries").glob("load-*/result")
        return Texts.load(entry).evaluation


def log_probs(model: torch.nn.Module, windows: Windows) -> Tensor:
    return torch.cat([model(torch.tensor([ids])).logits[0].log_softmax(-1) for ids in windows])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("evaluation", nargs="+", help="text files, or builtin")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--imatrix", default="")
    parser.add_argument("--tokens", type=int, default=4096, help="of each text, in windows of 512")
    args = parser.parse_args()

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.config.use_cache = False
    weights = matrices(model.eval().requires_grad_(False))
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module.bias is None:
            module.forward = partial(linear, weight=module.weight)  # the same product, sooner
    print_row("Format", "Bits", *(Path(text).stem for text in args.evaluation))
    print_row(*["---"] * (2 + len(args.evaluation)))
    with tempfile.TemporaryDirectory() as work:
        texts = [scored_windows(args, text, Path(work)) for text in args.evaluation]
        exact = [log_probs(model, windows) for windows in texts]
        write_gguf(model.config, weights, source := Path(work, "float.gguf"))
        for form in args.formats:
            bits = load_rounded(weights, source, form, args.imatrix)
            divergences = (
                torch.kl_div(log_probs(model, windows), wanted, log_target=True).sum(-1).mean()
                for windows, wanted in zip(texts, exact, strict=True)
            )
            print_row(form, f"{bits:.2f}", *(f"{kl:.4f}" for kl in divergences))


if __name__ == "__main__":
    main()
