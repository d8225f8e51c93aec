"""Each stage that `--device cuda` moves, against the same stage on the CPU."""

import numpy as np
import pytest
import torch

from qexport.checkpoint.reader import Checkpoint
from qexport.commands.model_source import ModelSource
from qexport.commands.runtimes import open_runtime
from qexport.evaluate.sample import simulate_steps
from qexport.execution.session import Options
from qexport.genie.interface import Role, Variant
from qexport.qnn.reference import steps
from qexport.runtime.models import SimulatedModel
from tests import tiny
from tests.helpers import cached_model, decibels, open_checkpoint, random_ids
from tests.support.lora import save_adapters

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

RECIPES = [
    "{preset: w8a16}",
    "{preset: w4a16, average_bits: 4.5}",
    "{preset: w4a16-block, head: {bits: 4}}",
]


def on_both(project, *settings):
    options = {"use_cache": False, "until": "evaluate"}
    torch.cuda.reset_peak_memory_stats()
    idle = torch.cuda.max_memory_allocated()
    cpu = project.run(*settings, device="cpu", **options)
    assert torch.cuda.max_memory_allocated() == idle
    cuda = project.run(*settings, device="cuda", **options)
    assert torch.cuda.max_memory_allocated() > idle
    return cpu, cuda


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_quality(project, checkpoint, family, recipe):
    model = checkpoint(family, hidden_size=128, intermediate_size=192)  # whole blocks
    cpu, cuda = on_both(project, f"model.id={model}", f"quantizer={recipe}")
    assert cuda.quality.float_ppl == pytest.approx(cpu.quality.float_ppl, rel=1e-4)
    assert cuda.quality.kl == pytest.approx(cpu.quality.kl, rel=0.25)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("preset", ["w8a16", "w4a16"])
def test_switchable_adapters(project, checkpoint, preset):
    settings, _ = save_adapters(project, checkpoint())
    cpu, cuda = on_both(project, f"quantizer.preset={preset}", *settings)
    for name in ("Support", "legal"):
        wanted, got = cpu.adapters[name].quality, cuda.adapters[name].quality
        assert got.float_ppl == pytest.approx(wanted.float_ppl, rel=1e-4)
        assert got.kl == pytest.approx(wanted.kl, rel=0.25)


def test_answers(project, task):
    cpu, cuda = on_both(project, *task[0])
    assert [answer["float"] for answer in cuda.answers] == [a["float"] for a in cpu.answers]
    wanted, got = (sum(a["quantized_correct"] for a in run.answers) for run in (cpu, cuda))
    assert got == pytest.approx(wanted, abs=2)


@pytest.mark.parametrize("kind", ["float", "simulated"])
def test_chat(project, checkpoint, kind):
    model_source, ids = (
        ModelSource(project.config(f"model.id={checkpoint('gemma3')}")),
        random_ids(40),
    )

    def logits(device):
        with open_runtime(model_source, Options(device=device), kind) as runtime:
            return torch.stack(
                [runtime.prefix_cache.prefill(ids[:n])[1].cpu() for n in range(30, 41)]
            )

    assert decibels(logits("cuda"), logits("cpu")) > 35


@pytest.mark.parametrize("family", ["llama3", "gemma3"])
def test_what_verification_expects(project, checkpoint, family):
    project.run(f"model.id={checkpoint(family)}", device="cuda", until="convert")
    cpu = open_checkpoint(checkpoint(family))
    cuda = Checkpoint(cpu.spec, sorted(checkpoint(family).glob("*.safetensors")), device="cuda")
    prompt = random_ids(20)
    chosen = [*steps(Variant(Role.PREFILL, 16, 64), 20), *steps(Variant(Role.DECODE, 1, 64), 20)]

    def logits(on, prompt):
        found = simulate_steps(SimulatedModel(cached_model(project.cache), on), prompt, chosen)
        return torch.from_numpy(np.concatenate([reference.logits for reference in found]))

    assert decibels(logits(cuda, prompt), logits(cpu, prompt)) > 35
    assert decibels(logits(cuda, prompt[::-1]), logits(cpu, prompt)) < 10
