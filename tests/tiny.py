"""Tiny random checkpoints of every family, written by transformers itself."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

import qexport

VOCABULARY = 512
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,  # not a power of two
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
# Each bends its RoPE within a few dozen positions, so that a wrong table shows in a short prompt.
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 32,
            },
        },
    ),
    "qwen2": ("qwen2", {"num_key_value_heads": 1}),
    "qwen3": (
        "qwen3",
        {
            "head_dim": 32,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1000.0,
                "factor": 32.0,
                "original_max_position_embeddings": 64,
            },
        },
    ),
    "mistral": (
        "mistral",
        {
            "sliding_window": 64,
            "num_key_value_heads": 4,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0},
        },
    ),
    "phi3": (
        "phi3",
        {
            "hidden_size": 128,
            "original_max_position_embeddings": 128,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.75,
                "short_factor": [1.5 + 0.2 * n for n in range(12)],
                "long_factor": [4.0 + n for n in range(12)],
            },
        },
    ),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 6.0,
            "attention_multiplier": 0.15,
            "residual_multiplier": 0.6,
            "logits_scaling": 1.5,
        },
    ),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "gemma3": (
        "gemma3_text",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 20,
            "sliding_window": 64,
            "tie_word_embeddings": False,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 2.0},
            },
        },
    ),
}


def corpus_texts(name):
    file = Path(qexport.__file__).parent / "data" / "corpus" / f"{name}.jsonl"
    records = [json.loads(line) for line in file.read_text().splitlines()]
    return [r.get("text") or "\n".join(m["content"] for m in r["messages"]) for r in records]


def make_tokenizer():
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8,
        special_tokens=["<s>", "</s>", "<|user|>", "<|assistant|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator(corpus_texts("calibration")[:6], trainer)
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def make_model(family="llama", seed=0, **changes):
    """Weights are large enough that attention is sharp and the next token is seldom a tie."""
    model_type, own = FAMILIES[family]
    settings = json.loads(json.dumps(_SHAPE | own | changes))
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.add_(0.25 * torch.randn_like(parameter) + 0.5 * ("self_attn" in name))
        elif name.endswith("bias"):
            parameter.normal_(0, 0.3)
        elif "embed_tokens" in name or "lm_head" in name:
            parameter.normal_(0, 0.2)
        else:
            gain = 1.6 if "self_attn" in name else 1
            parameter.normal_(0, gain * parameter.shape[1] ** -0.5)
    model.lm_head.weight[config.eos_token_id] *= 0.2  # so that answers run their full length
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    make_tokenizer().save_pretrained(folder)
    return folder
