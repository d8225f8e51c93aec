"""Tiny random vision-language checkpoints, and what transformers makes of a prompt for them."""

import json
from functools import cache

import numpy as np
import torch
import transformers
from PIL import Image

from tests import tiny

SIDE = 32
_ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": SIDE,
    "patch_size": 8,
}
_IDEFICS_MARKS = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
_PARTS = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)
_IDEFICS = (
    "llama",
    _IDEFICS_MARKS,
    {"size": {"longest_edge": 2 * SIDE}, "max_image_size": {"longest_edge": SIDE}},
)
_QWEN_MARKS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
_QWEN_ENCODER = {"hidden_size": 64, "intermediate_size": 96, "depth": 2, "num_heads": 2}
_QWEN_ENCODER |= {"patch_size": 4, "out_hidden_size": 96}
_QWEN = {  # the encoder's keys, and how many of the decoder's pairs turn with each axis
    "qwen2_5_vl": ({"window_size": 24, "fullatt_block_indexes": [1]}, [2, 5, 5]),
    "qwen3_vl": ({"num_position_embeddings": 36, "deepstack_visual_indexes": [0]}, [6, 5, 5]),
}
KINDS = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "qwen2_5_vl": ("qwen2", _QWEN_MARKS, {"patch_size": 4}),
    "qwen3_vl": ("qwen3", _QWEN_MARKS, {"patch_size": 4, "image_mean": [0.5] * 3}),
    # Its template takes plain text, as InternVL 3's first ones do.
    "internvl": (
        "qwen3",
        ["<IMG_CONTEXT>", "<img>", "</img>"],
        {"size": {"height": SIDE, "width": SIDE}, "max_patches": 4},
    ),
}


def save_vision_model(kind, folder):
    """Its features are about ten times the text's embeddings."""
    family, marks, processor = KINDS[kind]
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0}}
    text = tiny.make_model(family, vocab_size=576, tie_word_embeddings=False, **rope)
    decoder, encoder = text.config.to_dict(), _ENCODER | {"attention_bias": True}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.save(text, folder))
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.chat_template = _PARTS if family == "llama" else tokenizer.chat_template
    if kind in _QWEN:
        tokenizer.chat_template = _PARTS.replace("<image>", "".join(marks[n] for n in (1, 0, 2)))
        tokenizer.chat_template = tokenizer.chat_template.replace("{{ bos_token }}", "").replace(
            "</s>", "<|im_end|>"
        )
        encoder, decoder["model_type"] = _QWEN_ENCODER | _QWEN[kind][0], f"{kind}_text"
        decoder["rope_parameters"] = rope["rope_parameters"] | {"mrope_section": _QWEN[kind][1]}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=decoder,
        vision_config=encoder,
        image_token_id=tokenizer.convert_tokens_to_ids(marks[0]),
        tie_word_embeddings=False,
        pad_token_id=None,
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    model.eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.normal_(float("bias" not in name), 0.2)
        else:
            parameter.normal_(0, parameter[0].numel() ** -0.5 if "weight" in name else 0.5)
    model.get_decoder().load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.lm_head.weight[tiny.VOCABULARY :] *= 0.2  # those have no text
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@cache
def reference(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)
    return model.eval().requires_grad_(False)


def their_inputs(folder, text, files):
    """The ids and the pixels for a rendered prompt, with a placeholder for each picture."""
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pictures = [Image.open(file) for file in files]
    if "patch_size" in settings:
        squares = [picture.resize((SIDE, SIDE), Image.Resampling.BICUBIC) for picture in pictures]
        cutter = transformers.Qwen2VLImageProcessorPil(**settings)
        pixels = cutter(squares, do_resize=False, return_tensors="pt")["pixel_values"]
        text = text.replace(_QWEN_MARKS[0], _QWEN_MARKS[0] * 16)
        return tokenizer.encode(text, add_special_tokens=False), pixels
    if "max_patches" not in settings:
        cutter = transformers.Idefics3ImageProcessorPil(**settings)
        processor = transformers.Idefics3Processor(cutter, tokenizer, image_seq_len=4)
        made = processor([pictures], [text], return_tensors="pt", add_special_tokens=False)
        return made["input_ids"][0].tolist(), made["pixel_values"]
    cutter = transformers.GotOcr2ImageProcessorPil(**settings)
    made = cutter(pictures, crop_to_patches=True, return_tensors="pt")
    first, *others = text.split("<IMG_CONTEXT>")
    for count, after in zip(made["num_patches"], others, strict=True):
        first += f"<img>{'<IMG_CONTEXT>' * 4 * int(count)}</img>{after}"
    return tokenizer.encode(first, add_special_tokens=False), made["pixel_values"]


def their_logits(folder, ids, pixels):
    model, ids, more = reference(folder), torch.tensor([ids]), {}
    if pixels.dim() == 2:
        more["image_grid_thw"] = torch.tensor([[1, SIDE // 4, SIDE // 4]])
        more["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
    return model(input_ids=ids, pixel_values=pixels, **more).logits[0]


def save_picture(file, width, height, seed=0, **options):
    colours = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    Image.fromarray(colours).resize((width, height), Image.Resampling.BILINEAR).save(
        file, **options
    )
    return file
