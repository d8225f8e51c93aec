import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from qexport.checkpoint.layout import check_checkpoint
from qexport.checkpoint.reader import Checkpoint
from qexport.ir.block import QuantizedModel
from qexport.model.reading import read_spec
from qexport.runtime.context import ForwardContext
from qexport.runtime.inputs import advance
from qexport.runtime.models import FloatModel, SimulatedModel, logits
from tests.tiny_text import TEXTS

LINEARS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def open_checkpoint(folder, adapter=None):
    spec = read_spec(json.loads((folder / "config.json").read_text()))
    shards = sorted(folder.glob("model*.safetensors"))
    check_checkpoint(spec, shards)
    return Checkpoint(spec, shards, [adapter] if adapter else [])


def reference_model(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}  # no other has soft-capping
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    return model.eval().requires_grad_(False)


def reference_tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def random_ids(count, seed=0):
    return torch.randint(8, 500, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def no_forward_context(spec):
    """For layers that read nothing but the stream and their own past."""
    return ForwardContext(SimpleNamespace(spec=spec), [])


def streamed_logits(model, steps):
    """Feeds each list of ids after those before it, through the KV cache."""
    pasts, found = {}, []
    for ids, hidden in zip(steps, model.embed(steps), strict=True):
        forward_context = ForwardContext(model, ids)
        for layer in range(model.spec.num_hidden_layers):
            block, past = model.layer(layer), pasts.get(layer)
            hidden, pasts[layer] = advance(block, model.spec, layer, hidden, forward_context, past)
        found.append(logits(model, hidden))
    return torch.cat(found)


def assert_same_logits(folder, reference, adapter=None, ids=None):
    """A prefill, a second one with a past, and two decode steps."""
    ids = ids or random_ids(40)
    steps = [ids[:20], ids[20:-2], ids[-2:-1], ids[-1:]]
    ours = streamed_logits(FloatModel(open_checkpoint(folder, adapter)), steps)
    torch.testing.assert_close(ours, reference(torch.tensor([ids])).logits[0], atol=2e-3, rtol=0)


def rename_tensors(file, rename):
    """A tensor whose new name is None is dropped."""
    tensors = {rename(name): tensor.clone() for name, tensor in load_file(file).items()}
    save_file({name: tensor for name, tensor in tensors.items() if name}, file)


def cached_model(cache):
    (group,) = cache.glob("entries/quantize-*")
    blocks = sorted(group.glob("block-*"), key=lambda path: int(path.name.partition("-")[2]))
    return QuantizedModel(blocks)


def stages(report):
    return {stage.name: stage for stage in report.stages}


def recomputed(report):
    return {stage.name for stage in report.stages if not stage.cached} - {"plan", "package"}


def in_genie(bundle, **request):
    """Runs tests/in_genie.py on a bundle, in a process of its own."""
    command = [sys.executable, Path(__file__).with_name("in_genie.py"), json.dumps(request)]
    paths = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([*command, folder], cwd=bundle, env=env, capture_output=True)
        assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
        result = json.loads(Path(folder, "result.json").read_text())
        return result | {"logits": torch.from_numpy(np.load(Path(folder, "logits.npy")))}


def genie_tokens(bundle, prompt, count, poll=False):
    """Genie's greedy continuation, from the bundle's own config; `poll` keeps its busy waiting."""
    return in_genie(bundle, turns=[{"prompt": prompt}], max_tokens=count, poll=poll)["answers"][0]


def forced_logits(bundle, prompt, answer):
    """Teacher forcing: the ids, and Genie's logits after the prompt and each of the answer's."""
    logits = in_genie(bundle, turns=[{"prompt": prompt, "force": [*answer, 1]}])["logits"]
    assert len(logits) == len(answer) + 1
    return prompt + answer, logits


def worst_turn(bundle, reference, lengths, before=()):
    """In dB, over a chat in Genie whose turns have these numbers of tokens asked and answered."""
    config = json.loads((bundle / "genie_config.json").read_text())
    turns, ids, rows, stop = [], [], [], config["dialog"]["context"]["eos-token"][0]
    for seed, (asked, answered) in enumerate(lengths):
        prompt, answer = random_ids(asked, seed), [*random_ids(answered, 100 + seed), stop]
        turns.append({"prompt": prompt, "force": answer, "reset": bool(before) and not seed})
        rows += range(len(ids) + asked - 1, len(ids) + asked + answered)
        ids += prompt + answer
    genie_logits = in_genie(bundle, turns=[*before, *turns])["logits"][-len(rows) :]
    wanted = reference(torch.tensor([ids])).logits[0, rows]
    sizes = [answered + 1 for _, answered in lengths]
    return min(map(decibels, genie_logits.split(sizes), wanted.split(sizes)))


def simulated_logits(cache, folder, ids):
    """Of the one quantized model in the cache."""
    return streamed_logits(SimulatedModel(cached_model(cache), open_checkpoint(folder)), [ids])


def greedy_regret(model, prompt, answer):
    """For each token of the answer, how many nats less likely it is than the model's own choice."""
    scores = model(torch.tensor([prompt + answer])).logits[0, -len(answer) - 1 : -1]
    return scores.amax(1) - scores[range(len(answer)), answer]


def assert_genie_text(bundle, folder, family):
    """Genie's tokens for a prompt, its text for an answer, and its stop at the end of the turn."""
    tokenizer, text = reference_tokenizer(folder), "The ferry left\n é 日🙂 at 9"
    prompt = (bundle / "sample_prompt.txt").read_text()
    ids = tokenizer.encode(text, add_special_tokens=False)
    closing = tokenizer.convert_tokens_to_ids(TEXTS[family].closing)
    turn = {"prompt": "Hi there", "force": [*ids, closing, 20, 21, 1]}
    result = in_genie(bundle, turns=[turn], encode=[prompt, text])
    assert result["encoded"] == [tokenizer.encode(prompt, add_special_tokens=False), ids]
    assert result["answers"][0] in (tokenizer.decode(ids), f" {tokenizer.decode(ids)}")
    assert text in result["answers"][0]
    asked = torch.tensor([tokenizer.encode("Hi there", add_special_tokens=False)])
    assert decibels(result["logits"][:1], reference_model(folder)(asked).logits[0, -1:]) > 6


def decibels(got, wanted):
    """The signal-to-noise ratio of logits, whose mean over the vocabulary means nothing."""
    got, wanted = (x - x.mean(-1, keepdim=True) for x in (got, wanted))
    return -10 * ((got - wanted).square().sum() / wanted.square().sum()).log10().item()
