import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from qexport.jobs.child import Child, Job
from qexport.model.checkpoint import Checkpoint
from qexport.model.inputs import advance
from qexport.model.layout import check_checkpoint
from qexport.model.spec import read_spec
from qexport.quantize.models import FloatModel, SimulatedModel, logits
from qexport.quantized import QuantizedModel

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def open_checkpoint(folder, adapter=None):
    spec = read_spec(json.loads((folder / "config.json").read_text()))
    shards = sorted(folder.glob("model*.safetensors"))
    check_checkpoint(spec, shards)
    return Checkpoint(spec, shards, adapter)


def reference_model(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.eval().requires_grad_(False)


def random_ids(count, seed=0):
    return torch.randint(4, 500, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def streamed_logits(model, steps):
    """Feeds each list of ids after those before it, through the KV cache."""
    pasts, found = {}, []
    for hidden in model.embed(steps):
        for layer in range(model.spec.num_hidden_layers):
            block = model.layer(layer)
            hidden, pasts[layer] = advance(block, model.spec, layer, hidden, pasts.get(layer))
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
    return QuantizedModel.open(blocks)


def stages(report):
    return {stage.name: stage for stage in report.stages}


def recomputed(report):
    return {stage.name for stage in report.stages if not stage.cached} - {"plan", "package"}


def genie_tokens(bundle, prompt, count, poll=False):
    """Genie's greedy continuation, from the bundle's own config; `poll` keeps its busy waiting."""
    arguments = (bundle, prompt, count, poll)
    job = Job("qexport.stages.generate:continue_tokens", arguments, "verify", bundle.parent / "log")
    return Child(job).wait(lambda event: None)


def greedy_regret(model, prompt, answer):
    """For each token of the answer, how many nats less likely it is than the model's own choice."""
    return _regret(model(torch.tensor([prompt + answer])).logits[0], answer)


def simulated_regret(cache, folder, prompt, answer):
    """The same against the simulation of the one quantized model in the cache."""
    model = SimulatedModel(cached_model(cache), open_checkpoint(folder))
    return _regret(streamed_logits(model, [prompt + answer]), answer)


def _regret(scores, answer):
    scores = scores[-len(answer) - 1 : -1]
    return scores.amax(1) - scores[range(len(answer)), answer]
