"""LoRA adapters against PEFT, and those that must be refused or warned of."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from qexport.checkpoint.layout import read_tensors
from qexport.checkpoint.source import locate
from qexport.errors import InputError
from qexport.plan.planner import make_plan
from tests import tiny
from tests.helpers import (
    assert_same_logits,
    open_checkpoint,
    random_ids,
    reference_model,
    rename_tensors,
)
from tests.support.lora import save_lora
from tests.support.multimodal import save_multimodal
from tests.tiny_vision import SIDE, reference, save_vision_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS = "adapter_model.safetensors"
TABLES = ["embed_tokens", "lm_head"]
BY_PARAMETER = {"target_modules": ["v_proj"], "target_parameters": ["q_proj.weight"]}


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / WEIGHTS)), folder / WEIGHTS)


@pytest.fixture
def lora(tmp_path):
    return tmp_path / "lora"


@pytest.fixture
def plan(project, lora):
    return lambda *more: make_plan(project.config(f"model.adapter={lora}", *more), 1 << 34)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "alpha_pattern": {"layers.1.mlp.up_proj": 3}}),
        ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"], "use_rslora": True}),
        ("qwen2", {"target_modules": TABLES, "rank_pattern": {"lm_head": 2}}),
        ("mistral", {"modules_to_save": ["lm_head"]}),
        ("llama3", {"bias": "all", "modules_to_save": ["input_layernorm", "mlp"]}),
        ("llama", {"modules_to_save": ["embed_tokens"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": [], "target_parameters": ["q_proj.weight", "up_proj.weight"]}),
        ("llama", BY_PARAMETER | {"alpha_pattern": {"q_proj.weight": 20, "v_proj": 2}}),
        ("llama", BY_PARAMETER | {"alpha_pattern": {"q_proj": 20, "v_proj.weight": 2}}),
        ("llama", BY_PARAMETER | {"alpha_pattern": {r"^model\.layers\.1\..*t": 20}}),
    ],
)
def test_a_lora_is_merged_as_peft_applies_it(checkpoint, lora, family, options):
    tuned = save_lora(reference_model(checkpoint(family)), lora, **options)
    assert_same_logits(checkpoint(family), tuned, lora)


@pytest.mark.parametrize(
    ("family", "added", "options"),
    [
        ("llama", 5, {"modules_to_save": TABLES}),
        ("qwen2", 5, {"modules_to_save": TABLES}),
        ("qwen2", -4, {"modules_to_save": TABLES}),
        ("llama", 5, {"modules_to_save": ["embed_tokens"]}),
        ("llama", 5, {"modules_to_save": TABLES, "ensure_weight_tying": True}),
        ("llama", 5, {"target_modules": TABLES}),
        ("qwen2", 5, {}),
    ],
)
def test_a_resized_vocabulary(checkpoint, lora, plan, family, added, options):
    model = reference_model(checkpoint(family))
    size = model.config.vocab_size + added
    model.resize_token_embeddings(size, mean_resizing=False)
    tuned = save_lora(model, lora, **options)
    assert_same_logits(checkpoint(family), tuned, lora, [*random_ids(30), size - 1, size - 2])
    made = plan(f"model.id={checkpoint(family)}")
    assert (made.spec.vocab_size, made.all_faults, made.warnings) == (size, [], [])


def test_added_tokens_reach_the_bundle(project, checkpoint, lora):
    model = reference_model(checkpoint())
    size = model.config.vocab_size + 5
    model.resize_token_embeddings(size, mean_resizing=False)
    save_lora(model, lora, modules_to_save=TABLES)
    project.run(f"model.adapter={lora}")
    dialog = json.loads((project.output / "genie_config.json").read_text())["dialog"]
    assert dialog["context"]["n-vocab"] == size


@pytest.mark.parametrize("prefix", ["", "_orig_mod.module."])
@pytest.mark.parametrize("options", [{"modules_to_save": TABLES}, {"target_modules": TABLES}])
def test_a_raw_state_dict_keeps_the_adapters_name(checkpoint, lora, prefix, options):
    tuned = save_lora(reference_model(checkpoint()), lora, **options)
    raw = {prefix + name: tensor.clone() for name, tensor in tuned.state_dict().items()}
    assert any(".default" in name for name in raw)
    save_file(raw, lora / WEIGHTS)
    assert_same_logits(checkpoint(), tuned, lora)


@pytest.mark.parametrize("kind", ["gemma3", "idefics3"])
def test_a_lora_on_a_multimodal_model(tmp_path, lora, kind):
    model = save_multimodal(kind, tmp_path, old_names=True)
    tuned = save_lora(model, lora, embeddings=False, alpha_pattern={"1.self_attn.q_proj": 20})
    assert any("vision" in name for name in load_file(lora / WEIGHTS))
    assert_same_logits(tmp_path, tuned, lora)


@pytest.mark.parametrize("kind", ["gemma3", "llava"])  # with a tied head, and with its own
def test_factors_for_unembed_tokens_change_the_head(tmp_path, lora, kind):
    model = save_multimodal(kind, tmp_path)
    tuned = save_lora(model, lora, embeddings=False, target_modules=["q_proj", "lm_head"])
    rename_tensors(lora / WEIGHTS, lambda name: name.replace("lm_head", "model.unembed_tokens"))
    assert_same_logits(tmp_path, tuned, lora)
    rename_tensors(lora / WEIGHTS, lambda name: None if "unembed" in name else name)
    with pytest.raises(AssertionError):
        assert_same_logits(tmp_path, tuned, lora)


@pytest.mark.parametrize("module", ["output_layer", "model.language_model.head", "thinker.lm_head"])
def test_an_unknown_module_is_not_taken_for_the_image_encoder(tmp_path, lora, module):
    model = save_multimodal("llava", tmp_path)
    save_lora(model, lora, embeddings=False, target_modules=["q_proj", "lm_head"])
    rename_tensors(lora / WEIGHTS, lambda name: name.replace("lm_head", module))
    with pytest.raises(InputError, match=f"{module}.lora_A.weight, which belongs to no module"):
        open_checkpoint(tmp_path, lora)


@pytest.mark.parametrize("init", [False, "gaussian", "orthogonal", "mica", "nora"])
def test_initializations_that_leave_the_base_alone(checkpoint, lora, init):
    tuned = save_lora(reference_model(checkpoint()), lora, init_lora_weights=init)
    assert_same_logits(checkpoint(), tuned, lora)


@pytest.mark.parametrize(
    "change",
    [
        *({"init_lora_weights": i} for i in ("pissa_niter_4", "OLoRA", "astra", "lora_ga", "new")),
        {"use_dora": True},
        {"use_bdlora": {"nblocks": 2}},
        {"kasa_config": {"beta": 0.1}},
        {"peft_type": "IA3"},
        {"lora_alpha": "high"},
        {"alpha_pattern": {"(": 1}},
    ],
)
def test_a_config_that_cannot_be_merged_is_refused_by_its_key(checkpoint, lora, plan, change):
    save_lora(reference_model(checkpoint()), lora)
    edit_config(lora, **change)
    (fault,) = plan().faults
    assert next(iter(change)) in fault


Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
BREAKAGES = {
    "holds no tensors": lambda tensors: {},
    "with the shape [0]": lambda tensors: {name: torch.zeros(0) for name in tensors},
    "not matrices": lambda tensors: {name: t.flatten() for name, t in tensors.items()},
    "lacks its other half": lambda tensors: {n: t for n, t in tensors.items() if "lora_A" in n},
    "does not fit": lambda tensors: {n.replace(".1.", ".7."): t for n, t in tensors.items()},
    "several adapters (a, b)": lambda tensors: {
        n.replace(".weight", f".{name}.weight"): t.clone()
        for n, t in tensors.items()
        for name in "ab"
    },
    "is a bias": lambda tensors: tensors | {f"{Q_PROJ}.lora_B.bias": torch.ones(96)},
    "output_scale does not fit": lambda tensors: (
        tensors | {f"{Q_PROJ}.output_scale": torch.ones(1)}
    ),
    "which change the same weight": lambda tensors: (
        tensors | {n.replace(".layers", ".language_model.layers"): -t for n, t in tensors.items()}
    ),
    "either could be meant": lambda tensors: (
        tensors | {n.replace(".weight", ".default.weight"): -t for n, t in tensors.items()}
    ),
    "must hold both": lambda tensors: {
        "base_model.model.lm_head.modules_to_save.weight": torch.ones(9999, 96)
    },
}


@pytest.mark.parametrize("message", BREAKAGES)
def test_broken_weights_are_refused_by_the_plan(checkpoint, lora, plan, message):
    save_lora(reference_model(checkpoint()), lora)
    edit_tensors(lora, BREAKAGES[message])
    (fault,) = plan().faults
    assert message in fault


@pytest.mark.parametrize(
    ("trained", "init", "alpha"),
    [(False, True, 8), (False, "mica", 8), (False, "orthogonal", 8), (True, True, 0)],
)
def test_an_adapter_that_changes_nothing_is_refused(checkpoint, lora, plan, trained, init, alpha):
    save_lora(reference_model(checkpoint()), lora, trained, init_lora_weights=init)
    edit_config(lora, lora_alpha=alpha)
    (merged,) = plan().faults
    (switchable,) = plan("model.adapter=null", f"model.adapters.legal={lora}").faults
    assert merged.startswith("model.adapter changes nothing")
    assert switchable.startswith("model.adapters.legal changes nothing")

    edit_config(lora, lora_alpha=8)  # one small step of training is a change
    edit_tensors(lora, lambda ts: {n: t + 1e-5 * torch.randn_like(t) for n, t in ts.items()})
    assert not plan().faults


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_factors_that_cancel_in_a_16_bit_model_change_nothing(checkpoint, lora, plan, dtype):
    save_lora(reference_model(checkpoint()).to(dtype), lora, False, init_lora_weights="orthogonal")
    (fault,) = plan().faults
    assert "changes nothing" in fault


def test_an_adapter_of_an_encoder_that_is_left_out_changes_nothing(tmp_path, lora, plan):
    save_lora(save_multimodal("llava", tmp_path / "base"), lora, target_modules=["fc1"])
    (fault,) = plan(f"model.id={tmp_path / 'base'}", "model.vision=false").faults
    assert "changes nothing" in fault


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_untrained_copies_of_whole_modules_change_nothing(project, tmp_path, lora, plan, dtype):
    base = tiny.save(tiny.make_model().to(dtype), tmp_path / "half")
    save_lora(reference_model(base), lora, trained=False, modules_to_save=TABLES)
    for key in ("model.adapter", "model.adapters.legal"):
        with pytest.raises(InputError, match=f"{key} changes nothing"):
            project.run(f"model.id={base}", f"{key}={lora}", until="load")

    edit_tensors(lora, lambda ts: {n: t * 1.01 if "head" in n else t for n, t in ts.items()})
    made = plan(f"model.id={base}")
    assert not made.adapter.changes_nothing(read_tensors(made.spec, [base / "model.safetensors"]))


@pytest.mark.parametrize("nested", [False, True])  # as transformers 4 saves it, and as 5 does
def test_a_processor_saved_beside_the_adapter_wins(tmp_path, lora, plan, nested):
    base = save_vision_model("idefics3", tmp_path / "base")
    save_lora(reference.__wrapped__(base), lora)
    (lora / "processor_config.json").write_text('{"image_seq_len": 4}')
    assert plan(f"model.id={base}").spec.tiling.most_tiles == 5  # that file has no image settings

    settings = json.loads((base / "preprocessor_config.json").read_text())
    settings |= {"do_image_splitting": False, "image_mean": [0.1, 0.2, 0.3]}
    theirs = transformers.Idefics3ImageProcessorPil(**settings)
    if nested:
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        transformers.Idefics3Processor(theirs, tokenizer, image_seq_len=4).save_pretrained(lora)
    else:
        theirs.save_pretrained(lora)
    tiling = plan(f"model.id={base}").spec.tiling
    tile = np.full((3, SIDE, SIDE), 200, np.uint8)
    (wanted,) = theirs([Image.fromarray(tile.T)], return_tensors="np")["pixel_values"]
    assert len(wanted) == tiling.most_tiles == 1
    np.testing.assert_allclose(tiling.pixels(tile), wanted, atol=1e-5)


def test_a_template_in_the_processors_config_beside_the_adapter_wins(checkpoint, lora, plan):
    save_lora(reference_model(checkpoint()), lora)
    (lora / "processor_config.json").write_text('{"chat_template": "{{ messages }}"}')
    assert plan().text_files.templates() == {"default": "{{ messages }}"}


def test_an_adapter_given_as_the_model(checkpoint, lora):
    save_lora(reference_model(checkpoint()), lora)
    shutil.copy(checkpoint() / "config.json", lora)
    for name in ("", "config.json", WEIGHTS):
        with pytest.raises(InputError, match="is a LoRA adapter"):
            locate(str(lora / name), "model.id")


def test_an_adapter_beside_a_whole_model_is_not_ignored_in_silence(project, checkpoint, lora):
    save_lora(reference_model(checkpoint()), shutil.copytree(checkpoint(), lora))
    (fault,) = make_plan(project.config(f"model.id={lora}"), 1 << 34).faults
    assert "holds a LoRA adapter beside its weights" in fault
    assert not make_plan(
        project.config(f"model.id={lora}", f"model.adapter={lora}"), 1 << 34
    ).faults
