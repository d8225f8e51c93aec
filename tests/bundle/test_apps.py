"""What GenieX and ChatApp read. Neither runs on x86, so these follow the rules in their source."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

from qexport.bundle.chat_app import chat_app_template
from qexport.checkpoint.text_files import TextFiles
from qexport.config.schema import ChatSection
from qexport.data.prepared import Texts
from qexport.errors import InputError
from qexport.genie.config import _positional_encoding
from qexport.model.reading import read_spec
from qexport.plan.planner import make_plan
from qexport.stages.load import open_chat_format
from tests.genie.in_geniex import GRAPH_NAME, rope_frequencies
from tests.helpers import reference_model, reference_tokenizer
from tests.tiny_text import TEXTS

pytestmark = pytest.mark.shares_exports

QUICK = ["evaluation.tokens=0", "target.verify=false"]


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def test_the_default_bundle_has_what_geniex_reads(project, checkpoint):
    folder = checkpoint("qwen3")
    options = "chat.template_options={enable_thinking: false}"
    project.run(f"model.id={folder}", *QUICK, "target.embedding=table", "target.splits=2", options)
    metadata, manifest = read(project.output, "metadata"), read(project.output, "manifest")
    assert manifest["runtimes"] == ["genie", "geniex"]
    assert metadata["model_id"].startswith("llama_v3_")
    assert metadata["model_files"].keys() == manifest["graphs"].keys()
    assert all(re.fullmatch(GRAPH_NAME, graph["qnn_name"]) for graph in manifest["graphs"].values())
    first = metadata["model_files"]["prompt_ar16_cl64_1_of_2"]["inputs"]
    assert [name for name in first if not re.search("mask|position|past", name)] == [
        "inputs_embeds"
    ]

    geniex, tokenizer = metadata["geniex"], reference_tokenizer(folder)
    assert geniex["ctx_bins"] == sorted(project.binaries())
    assert geniex["context"]["eos_token"] == tokenizer.convert_tokens_to_ids(
        ["<|im_end|>", "<|endoftext|>"]
    )
    assert (geniex["sampler"]["temp"], geniex["sampler"]["top_k"]) == (0, 1)
    table = geniex["embedding"]
    assert (table["lut_path"], table["datatype"]) == ("embedding_weights.raw", "ufixed16")
    rows = np.fromfile(project.output / table["lut_path"], np.uint16).reshape(512, -1)
    rows = (rows.astype(np.float32) + table["quant_param"]["offset"]) * table["quant_param"][
        "scale"
    ]
    original = reference_model(folder).get_input_embeddings().weight.numpy()
    np.testing.assert_allclose(
        rows @ rows.T, original @ original.T, atol=1e-3 * (original**2).sum(1).max()
    )  # it is rotated

    chat = [{"role": "user", "content": "Hi"}]
    template = read(project.output, "tokenizer_config")["chat_template"]
    ((rendered,), _) = render_jinja_template(
        [chat], chat_template=template, add_generation_prompt=True
    )
    assert rendered == tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=False, enable_thinking=False
    )
    assert rendered.endswith("</think>\n\n")

    faults = schema_faults(project.output / "metadata.json")
    assert faults == ["geniex"]  # GenieX added this section after that release of the schema


def schema_faults(file):
    """The keys that qai-hub-models' own schema refuses."""
    script = os.path.join(os.path.dirname(__file__), "qualcomm_schema.py")
    done = subprocess.run([sys.executable, script, file], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in ("llama", "llama3", "phi3", "glm")),
        ("llama", {"rope_type": "linear", "factor": 4.0}),
        ("qwen2", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}),
    ],
)
def test_geniex_computes_the_rope_that_transformers_does(checkpoint, family, changes):
    config = read(checkpoint(family), "config")
    config |= {"rope_scaling": changes} if changes else {}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config))
    spec, wanted = read_spec(config), model.rotary_emb.inv_freq
    found = _positional_encoding(spec.ropes)
    scaling = found.get("rope-scaling", {"rope_type": "default"})
    encoding = {"rope_theta": found["rope-theta"], "rope_scaling": scaling}
    frequencies, gain = rope_frequencies(encoding, spec.head_dim // 2)
    wanted = torch.nn.functional.pad(wanted, (0, spec.head_dim // 2 - len(wanted)))
    np.testing.assert_allclose(frequencies, wanted, rtol=1e-5, atol=1e-20)
    assert gain == 1  # the model's own is in the weights


@pytest.mark.parametrize("has_table", [False, True])
@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize(
    "family", ["llama", "llama3", "qwen2", "qwen3", "phi3", "granite", "gemma3", "glm"]
)
def test_chat_apps_strings_make_the_templates_prompts(checkpoint, family, system, has_table):
    chat_format = open_chat_format(
        TextFiles(checkpoint(family)), 512, ChatSection(system_prompt=system)
    )
    first, later = chat_format.wrappings
    texts = SimpleNamespace(
        first_turn=first,
        later_turn=later,
        closing=chat_format.closing,
        system_turn=chat_format.system_turn(),
    )
    texts.later_before = lambda table: Texts.later_before(texts, table)
    found = chat_app_template(texts, has_table)
    strings = SimpleNamespace(**found.strings)

    def turn(text):
        return strings.user_prefix + text + strings.user_suffix + strings.assistant_prefix

    rendered = (
        strings.system_prefix + strings.default_system_prompt + strings.system_suffix + turn("Hi")
    )
    rendered += "\n" * (family == "glm")  # its model writes that itself
    rendered += "Hello" + TEXTS[family].closing * (not has_table) + turn("Why?")
    chat = [
        {"role": role, "content": text}
        for role, text in (("user", "Hi"), ("assistant", "Hello"), ("user", "Why?"))
    ]
    prompt = system or (
        "adds the system prompt" in (found.caveat or "") and strings.default_system_prompt
    )
    chat = [{"role": "system", "content": prompt}] * bool(prompt) + chat
    wanted = reference_tokenizer(checkpoint(family)).apply_chat_template(
        chat, add_generation_prompt=True, tokenize=False
    )
    rendered, wanted = (re.sub("Today: .*", "", text) for text in (rendered, wanted))
    if "lack the '\\n'" in (found.caveat or ""):
        assert not system
        assert rendered.replace("\n", "") == wanted.replace("\n", "")
    else:
        assert rendered == wanted


@pytest.mark.parametrize(
    ("family", "setting", "reason"),
    [
        ("olmo3", "target.prefill_length=25", "sliding window"),
        ("llama", "chat.grammar={regex: a+}", "grammar"),
        ("llama", "chat.template=reversed.jinja", "template engine lacks"),
    ],
)
def test_what_geniex_would_run_wrongly_is_left_out_or_refused(
    project, checkpoint, family, setting, reason
):
    template = project.folder / "reversed.jinja"
    turns = (
        "{% for turn in messages | reverse %}{{ turn.role }}: {{ turn.content }}</s>{% endfor %}"
    )
    template.write_text(turns + "{% if add_generation_prompt %}assistant:{% endif %}")
    settings = [
        f"model.id={checkpoint(family)}",
        setting.replace(template.name, str(template)),
        *QUICK,
    ]
    with pytest.raises(InputError, match=f"GenieX cannot run this bundle rightly.*{reason}"):
        project.run(*settings, "target.runtime=[genie, geniex]")
    assert project.run(*settings).bundles[0].runtimes == ["genie"]
    metadata = read(project.output, "metadata")
    assert ("geniex" in metadata, metadata["model_files"]) == (False, {})
    assert len(metadata["genie"]["chat_template"]) == 6
    assert re.search(f"not for GenieX.*{reason}", (project.output / "README.md").read_text())


def test_an_8_bit_table_keeps_its_rows_scales_unless_geniex_is_asked_for(project):
    settings = ["target.embedding=table", "quantizer.embedding.bits=8"]
    kept, asked = (
        make_plan(project.config(*settings, *more), 1 << 34)
        for more in ([], ["target.runtime=geniex"])
    )
    assert (kept.targets[0].runtimes, kept.config.quantizer.embedding_by_row) == (("genie",), True)
    assert (asked.faults, asked.config.quantizer.embedding_by_row) == ([], False)


def test_several_chips_get_an_index(project):
    project.output.mkdir(parents=True)
    (project.output / "index.json").write_text("[]")
    chips = "target.soc=[SM8750, QCS6490]"
    with pytest.raises(InputError, match="not the index that qexport writes"):
        project.run(chips, *QUICK)
    (project.output / "index.json").unlink()
    project.run(chips, *QUICK)
    listed = read(project.output, "index")["bundles"]
    assert [(entry["soc"], entry["htp_arch"], entry["runtimes"]) for entry in listed] == [
        ("SM8750", "v79", ["genie", "geniex"]),
        ("QCS6490", "v68", []),
    ]
    assert all(
        read(project.output / entry["folder"], "manifest")["soc"] == entry["soc"]
        for entry in listed
    )
    project.run("target.soc=[SM8750]", *QUICK)
    assert [entry["soc"] for entry in read(project.output, "index")["bundles"]] == ["SM8750"]
