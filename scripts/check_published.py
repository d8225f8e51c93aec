"""Check published models' configs, templates and tokenizers against transformers.

python scripts/check_published.py FOLDER    with configs/*.json, templates/*.jinja, tokenizers/*/

Random tool calls are also rendered through each template, and must be read back unchanged.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import torch
import transformers
from measure import print_row
from random_calls import check_round_trips
from random_checkpoint import write_tokenizer

from qexport.checkpoint.reader import Checkpoint
from qexport.checkpoint.text_files import TextFiles
from qexport.genie.text import check_text, for_genie
from qexport.model.reading import read_spec, text_config
from qexport.runtime.context import ForwardContext
from qexport.runtime.inputs import advance
from qexport.runtime.models import FloatModel, logits
from qexport.text.chat import Chat, ChatFormat
from qexport.text.tokenizer import Tokenizer

_ANY_SIZE = 1 << 30
_RANDOM_ANSWERS = 500
_TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "When does the ferry leave?"},
    {"role": "assistant", "content": "At nine."},
    {"role": "user", "content": "Größe 日本語 🙂"},
]
_SMALL_ENCODER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
_TOOLS = [{"type": "function", "function": {"name": "tide", "description": "", "parameters": {}}}]


def check_config(file: Path, scratch: Path) -> str:
    """Check a config with random weights, after reducing its layers, MLP width and vocabulary."""
    published = dict(text_config(json.loads(file.read_text())))
    read_spec(published)
    layers = min(published["num_hidden_layers"], 6 if published["hidden_size"] <= 2304 else 2)
    if published.get("num_kv_shared_layers"):  # a layer of each kind, and one that reads its cache
        layers, kinds = 4, ["sliding_attention", "full_attention"] * 2
        published |= {"layer_types": kinds, "num_kv_shared_layers": 2}
        published["vocab_size_per_layer_input"] = 256
    small = published | {"num_hidden_layers": layers, "intermediate_size": 64, "vocab_size": 256}
    small |= {
        "shared_intermediate_size": 64,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    for key in ("layer_types", "no_rope_layers"):
        small |= {key: small[key][:layers]} if small.get(key) else {}
    (scratch / "config.json").write_text(json.dumps(small))
    config = transformers.AutoConfig.from_pretrained(scratch)
    builder = transformers.AutoModelForCausalLM
    # it exists only with a vision encoder
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        kind, builder = (
            config.model_type.removesuffix("_text"),
            transformers.AutoModelForImageTextToText,
        )
        parts = {"text_config": config.to_dict(), "vision_config": _SMALL_ENCODER}
        config = transformers.AutoConfig.for_model(kind, **parts, tie_word_embeddings=True)
    reference = builder.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    reference.save_pretrained(scratch)

    model = FloatModel(
        Checkpoint(
            replace(read_spec(small), multimodal_type=config.model_type),
            sorted(scratch.glob("*.safetensors")),
        )
    )
    ids = torch.randint(256, (40,))
    (hidden,) = model.embed([ids.tolist()])
    forward_context = ForwardContext(model, ids.tolist())
    for layer in range(layers):
        hidden, _ = advance(model.layer(layer), model.spec, layer, hidden, forward_context)
    wanted = reference(ids[None]).logits[0]
    error = float((logits(model, hidden) - wanted).norm() / wanted.norm())
    if not error < 1e-4:
        raise ValueError(f"the logits differ by {error:.1e}")
    return f"logits within {error:.0e}"


def check_template(file: Path, scratch: Path) -> str:
    """Check a template with a substitute tokenizer that has its special tokens."""
    write_tokenizer(scratch, 512)
    (scratch / "config.json").write_text("{}")
    reference = transformers.AutoTokenizer.from_pretrained(scratch, bos_token="<s>")
    reference.add_tokens(re.findall(r"<\|?\w+\|?>", file.read_text()), special_tokens=True)
    reference.save_pretrained(scratch)
    shutil.copy(file, scratch / "chat_template.jinja")
    files = TextFiles(scratch)
    ours = ChatFormat(files, Tokenizer(files, _ANY_SIZE))
    for chat in (Chat(_TURNS[1:]), Chat(_TURNS), Chat(_TURNS, _TOOLS)):
        options = {"tools": chat.tools, "chat_template": file.read_text(), "tokenize": False}
        messages = chat.messages
        if chat.tools and "message['tools']" in file.read_text():  # Phi-4's reads them from a turn
            messages = [messages[0] | {"tools": json.dumps(chat.tools)}, *messages[1:]]
        try:
            wanted = reference.apply_chat_template(messages, add_generation_prompt=True, **options)
        except Exception:  # this template takes no such chat
            continue
        for form in ("%d %b %Y", "%d %B %Y"):
            day = datetime(2025, 1, 15).strftime(form)
            wanted = wanted.replace(datetime.now().strftime(form), day)
        if ours.prompt(chat) != wanted:
            raise ValueError(f"{ours.prompt(chat)!r} is not {wanted!r}")
    stops = reference.convert_ids_to_tokens(ours.stop_tokens())
    read_back = check_round_trips(ours, _RANDOM_ANSWERS)
    calls = f"{read_back} random tool calls read back" if read_back else "renders no tool calls"
    return f"same text; stops at {stops}; {calls}"


def check_tokenizer(folder: Path, scratch: Path) -> str:
    shutil.copytree(folder, scratch, dirs_exist_ok=True)
    if not (scratch / "config.json").exists():
        (scratch / "config.json").write_text("{}")
    ours, text = Tokenizer(TextFiles(scratch), _ANY_SIZE), _TURNS[-1]["content"]
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    if ours.opening + ours.encode(text) != reference.encode(text):
        raise ValueError("the tokens differ")
    check_text(for_genie(ours), ours, text)
    return "same tokens; the same text a token at a time"


CHECKS: dict[str, Callable[[Path, Path], str]] = {
    "configs/*.json": check_config,
    "templates/*.jinja": check_template,
    "tokenizers/*/": check_tokenizer,
}


@torch.no_grad()
def main(folder: Path) -> int:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    found = [(path, check) for glob, check in CHECKS.items() for path in sorted(folder.glob(glob))]
    failures = 0
    for path, check in found:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                result = check(path, Path(scratch))
            except Exception as error:
                result, failures = f"FAILED: {error}", failures + 1
        print_row(path.relative_to(folder), result)
    print(f"{len(found) - failures} of {len(found)} agree with transformers.")
    return int(failures > 0 or not found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    sys.exit(main(parser.parse_args().folder))
