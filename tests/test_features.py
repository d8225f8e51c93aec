"""Every command and major config key, with every kind of model.

Each pair works, or `plan` refuses it by the key's name. A new feature adds one row: a kind of model
to KINDS, a command to COMMANDS, or a key to KEYS. Embedding models, which generate nothing,
go through their commands in genie/test_embedders.py.
"""

import io
import json
import multiprocessing
import socket
import sys
import time
from dataclasses import dataclass
from types import SimpleNamespace

import openai
import peft
import pytest
import torch
import typer
import yaml

import qexport
from qexport.cli.app import app
from qexport.commands.model_source import open_model_source
from qexport.commands.tune import search
from qexport.errors import InputError
from tests.helpers import reference_model
from tests.support.gptq import save_packed
from tests.tiny_vision import save_picture, save_vision_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*use of fork")


def lora(folder, base):
    torch.manual_seed(0)
    options = peft.LoraConfig(target_modules=["q_proj", "down_proj"], r=4, init_lora_weights=False)
    peft.get_peft_model(reference_model(base), options).save_pretrained(folder / "lora")
    return str(folder / "lora")


def awq(folder):
    save_packed(folder, {"quant_method": "awq"}, "gemm", sym=False)
    return str(folder)


# Each gives the config's `model` section.
KINDS = {
    "dense": lambda folder, tiny: {"id": str(tiny())},
    "sliding window": lambda folder, tiny: {"id": str(tiny("olmo3"))},
    "recurrent state": lambda folder, tiny: {"id": str(tiny("lfm2"))},
    "vision": lambda folder, tiny: {
        "id": str(save_vision_model("smolvlm", folder / "m")),
        "max_tiles": 1,
    },
    "experts": lambda folder, tiny: {"id": str(tiny("granitemoeshared"))},
    "AWQ": lambda folder, tiny: {"id": awq(folder / "m")},
    "merged LoRA": lambda folder, tiny: {"id": str(tiny()), "adapter": lora(folder, tiny())},
    "switchable adapters": lambda folder, tiny: {
        "id": str(tiny()),
        "adapters": {"legal": lora(folder, tiny())},
    },
}


class Export:
    """One kind's finished export, with whose cache all its cells run."""

    def __init__(self, project, model, capsys):
        self.folder, self.file, self.bundle = project.folder, project.file, project.output
        self.capsys, self.has_vision = capsys, "max_tiles" in model
        config = {
            "model": model,
            "calibration": {"tokens": 512, "sequence_length": 64},
            "evaluation": {"tokens": 128, "sequence_length": 64, "max_kl": 5},
            "target": {"soc": "SM8750", "context_length": [96], "prefill_length": 16},
            "output": str(self.bundle),
        }
        config["target"]["weight_sharing"] = False  # so that Genie can load the bundle here
        self.file.write_text(yaml.safe_dump(config))
        (self.folder / "task.txt").write_text("Hello\nGood night\n")
        self.adapter = [f"--adapter={name}" for name in model.get("adapters", ())]
        self.picture = [f"--image={save_picture(self.folder / 'a.png', 32, 32)}"] * self.has_vision
        self.report = self.json("run", self.file)

    def cli(self, *arguments):
        self.capsys.readouterr()
        code = app(list(map(str, arguments)), standalone_mode=False)
        printed = self.capsys.readouterr()
        assert not code, printed.err
        return printed.out

    def json(self, *arguments):
        return json.loads(self.cli(*arguments, "--json"))

    def answer(self, *arguments, with_picture=True):
        """What `chat` prints when it is given the bundle and one question."""
        options = [*self.adapter, *self.picture * with_picture, "--max-tokens=2", *arguments]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "stdin", SimpleNamespace(buffer=piped(b"Hi\n"), isatty=bool))
            return self.cli("chat", self.bundle, *options)


def piped(content):
    return io.BufferedReader(io.BytesIO(content))


def plan_shows_all_cached(export):
    cached = export.json("plan", export.file, "--jobs=1")["cached"]
    assert cached == dict.fromkeys(cached, True) and "evaluate" in cached
    other = export.json("plan", export.file, "--set=evaluation.tokens=64")["cached"]
    assert not other["evaluate"]


def rerun_is_cached(export):
    stages = export.json("run", export.file)["stages"]
    assert [stage for stage in stages if not stage["cached"]] == []


def data_shows_the_windows(export):
    assert export.json("data", export.file, "--jobs=1")["windows"]["calibration"]


def inspect_and_compare_read_the_bundle(export):
    assert "SM8750" in export.cli("inspect", export.bundle)
    assert "KL" in export.cli("compare", export.bundle, export.bundle, "--check")


def genie_answers_as_the_host_does(export):
    letters = "--set=chat.grammar={regex: '[a-z]{8}'}"  # Genie prints no invalid UTF-8
    options = [*export.adapter, *export.picture, "--max-tokens=2", letters]
    answer = export.cli("generate", export.bundle, "Hi", *options)
    simulated, original = export.answer(letters), export.answer(letters, "--float")
    assert all(text.strip().isalpha() for text in (answer, simulated, original))
    assert answer in (simulated, original)  # those two differ where two tokens nearly tie


def serve_answers_as_chat_does(export):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    arguments = ["serve", str(export.bundle), f"--port={port}", *export.adapter]
    server = multiprocessing.get_context("fork").Process(target=app, args=[arguments])
    server.start()
    try:
        while server.is_alive() and not is_listening(port):
            time.sleep(0.02)
        url, asked = f"http://127.0.0.1:{port}/v1", [{"role": "user", "content": "Hi"}]
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120) as client:
            (model,) = client.models.list()
            reply = client.chat.completions.create(model=model.id, messages=asked, max_tokens=2)
    finally:
        server.kill()
        server.join()
    assert reply.choices[0].message.content.strip() == export.answer(with_picture=False).strip()


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def explain_ranks_tensors(export):
    options = [*export.adapter, "--max-tokens=2", "--jobs=1"]
    found = export.json("explain", export.bundle, "Hi", *options)
    assert found["tensors"] and len(found["prompt"]["answers"]) == 2


def profile_times_every_graph(export):
    speeds = export.json("profile", export.bundle, "--simulate")
    timed = {split["graph"] for speed in speeds for split in speed["splits"] if split["step_ms"]}
    assert timed == {check["graph"] for check in export.report["verification"]}


def a_preset_replaces_the_bundles(export):
    changed = open_model_source(export.bundle, ["quantizer.preset=w4a16-block"]).config
    wanted = qexport.load_config(export.file, ["quantizer.preset=w4a16-block"])
    assert changed.quantizer.weights.bits == 4
    assert changed.quantizer.model_dump() == wanted.quantizer.model_dump()
    assert changed.calibration.tokens == 512  # the user's, which no preset decided


def tune_shrinks_it_and_keeps_the_users_settings(export):
    rules = [{"match": "*layers.1.*v_proj", "weights": {"bits": 16}}]
    if export.has_vision:
        rules.append({"match": "*vision*.1.mlp.fc1", "weights": {"bits": 4, "block_size": None}})
    given = {"rules": rules, "activations": {"headroom": 1.5}, "rounding": "nearest"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "_MOST_TRIALS", 2)
        found = export.json("tune", export.file, f"--set=quantizer={json.dumps(given)}", "--jobs=1")
    assert found["chosen"]["bytes_per_token"] < found["candidates"][0]["bytes_per_token"]
    tuned = yaml.safe_load((export.folder / "tiny-tuned.yaml").read_text())["quantizer"]
    assert (tuned["rules"][-len(rules) :], tuned["activations"]) == (rules, given["activations"])


COMMANDS = {
    "plan": plan_shows_all_cached,
    "run": rerun_is_cached,
    "data": data_shows_the_windows,
    "inspect, compare": inspect_and_compare_read_the_bundle,
    "generate, chat": genie_answers_as_the_host_does,
    "serve": serve_answers_as_chat_does,
    "explain": explain_ranks_tensors,
    "profile": profile_times_every_graph,
    "--set on a bundle": a_preset_replaces_the_bundles,
    "tune": tune_shrinks_it_and_keeps_the_users_settings,
}


@dataclass(frozen=True)
class Key:
    until: str  # the last stage to run
    has_effect: object  # tells from the report, and from that of the export without the key
    refused_for: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # other settings


def graphs(report):
    return sum(stage["items"] for stage in report["stages"] if stage["name"] == "lower")


def has_graphs(report, before):
    return graphs(report) == graphs(before)


def has_more_graphs(report, before):
    return graphs(report) > graphs(before)


def reads_less(report, before):
    return report["speed"][0]["bytes_per_token"] < before["speed"][0]["bytes_per_token"]


def has_other_kl(report, before):
    return 0 < report["quality"]["kl"] != before["quality"]["kl"]


def answers_in_digits(report, before):
    return [answer["quantized"].isdigit() for answer in report["answers"]] == [True, True]


def has_16_bit_cache(report, before):
    return report["config"]["quantizer"]["kv_cache"]["bits"] == 16 and report["verification"]


def writes_two_bundles(report, before):
    return [bundle["written"] for bundle in report["bundles"]] == [True, True]


def measures_speculation(report, before):
    return report["speculation"]["held_out_tokens"] and report["verification"]


def ships_a_table(report, before):
    return report["bundles"][0]["written"] and report["config"]["target"]["embedding"] == "table"


KEYS = {
    "quantizer={preset: w4a16-block, average_bits: 5}": Key("verify", reads_less),
    "quantizer.rotate=false": Key("lower", has_other_kl),
    "quantizer.kv_cache.bits=16": Key("verify", has_16_bit_cache),
    "target.splits=2": Key("verify", has_more_graphs),
    "target.context_length=[80, 96]": Key("lower", has_more_graphs),
    "target.embedding=graph": Key("lower", has_graphs, refused_for=("vision",)),
    "target.embedding=table": Key("package", ships_a_table),
    "target.soc=[SM8650, SM8750]": Key("package", writes_two_bundles),
    "target.verify_in_genie=true": Key("verify", lambda report, before: report["in_genie"]),
    "target.speculation=true": Key(
        "verify",
        measures_speculation,
        refused_for=("sliding window", "recurrent state", "vision", "switchable adapters"),
        needs=("target.qairt=2.51", "target.speculation_prompts=8"),
    ),
    "chat.grammar={regex: '[0-9]{2}'}": Key("evaluate", answers_in_digits),
}


def check_key(export, kind, setting, key):
    output = export.folder / f"output-{list(KEYS).index(setting)}"
    settings = [f"--set={each}" for each in (setting, *key.needs, f"output={output}")]
    if key.until == "evaluate":
        settings.append(f"--set=evaluation.prompts={export.folder / 'task.txt'}")
    if kind in key.refused_for:
        with pytest.raises(InputError, match=setting.partition("=")[0]):
            export.cli("plan", export.file, *settings)
    else:
        report = export.json("run", export.file, f"--until={key.until}", *settings)
        assert key.has_effect(report, export.report)


@pytest.mark.parametrize("kind", KINDS)
def test_features_compose(project, checkpoint, capsys, subtests, kind):
    export = Export(project, KINDS[kind](project.folder, checkpoint), capsys)
    for name, check in COMMANDS.items():
        with subtests.test(name):
            check(export)
    for setting, key in KEYS.items():
        with subtests.test(setting):
            check_key(export, kind, setting, key)


def test_the_commands_that_take_a_config_take_the_same_options():
    commands = typer.main.get_command(app).commands
    flags = {
        name: {f for p in command.params for f in p.opts} for name, command in commands.items()
    }
    with_config = {name for name in commands if "--set" in flags[name]}
    assert with_config >= {"run", "plan", "data", "chat", "explain", "tune", "profile"}
    for name in with_config:
        assert flags[name] >= {"--cache-dir", "--jobs", "--max-memory", "--device"}, name
