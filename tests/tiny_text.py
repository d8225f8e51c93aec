"""Each family's kind of tokenizer, template and stop tokens, in small model-written files."""

import functools
import io
import json
from dataclasses import dataclass, replace
from pathlib import Path

import sentencepiece
import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers

import qexport

VOCABULARY = 512
SPECIAL_TOKENS = 6  # every tokenizer opens with its BOS, its EOS, and the rest of these
_WORDS = r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"
_TURNS = "{%% for m in messages %%}%s{%% endfor %%}{%% if add_generation_prompt %%}%s{%% endif %%}"
_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
_CALLS = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
_DATE = "Today: {{ strftime_now('%d %b %Y') }}\n"
_CHATML = _TURNS % (
    "<|im_start|>{{ m.role }}\n{{ m.content }}" + _CALLS + "<|im_end|>\n",
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
)
_DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}"
    "<|im_start|>system\nYou are a careful helper.<|im_end|>\n{% endif %}"
)
_INSTRUCT = "{{ bos_token }}" + _TURNS % (
    "{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}",
    "",
)


@dataclass(frozen=True)
class Text:
    kind: str  # bytes, split, model, prepend, metaspace or gemma; see `_tokenizer`
    tokens: tuple[str, ...]  # BOS, EOS, and the template's
    template: str
    closing: str  # what ends an assistant's turn; only the second token is listed as EOS
    adds_bos: bool = True
    home: str = "tokenizer_config.json"  # of the template
    tokenizer_class: str = "PreTrainedTokenizerFast"


_QWEN = ("<|pad|>", "<|endoftext|>", "<|im_start|>", "<|im_end|>")
TEXTS = {
    "llama": Text(
        "bytes",
        ("<s>", "</s>", "<|user|>", "<|assistant|>"),
        "{{ bos_token }}" + _TURNS % ("<|{{ m.role }}|>{{ m.content }}</s>", "<|assistant|>"),
        "</s>",
        home="chat_template.jinja",
    ),
    "llama2": Text("model", ("<s>", "</s>"), _INSTRUCT, "</s>", tokenizer_class="LlamaTokenizer"),
    "llama3": Text(
        "split",
        ("<|begin_of_text|>", "<|end_of_text|>", "<|head|>", "<|body|>", "<|eot_id|>"),
        "{{ bos_token }}"
        + _DATE
        + _TOOLS
        + _TURNS
        % (
            "<|head|>{{ m.role }}<|body|>\n\n{{ m.content | trim }}" + _CALLS + "<|eot_id|>",
            "<|head|>assistant<|body|>\n\n",
        ),
        "<|eot_id|>",
    ),
    "qwen2": Text("split", _QWEN, _DEFAULT_SYSTEM + _TOOLS + _CHATML, "<|im_end|>", adds_bos=False),
    "qwen3": Text("split", _QWEN, _TOOLS + _CHATML, "<|im_end|>", adds_bos=False),
    "mistral": Text("metaspace", ("<s>", "</s>", "[INST]", "[/INST]"), _INSTRUCT, "</s>"),
    "phi3": Text(
        "prepend",
        ("<s>", "<|endoftext|>", "<|user|>", "<|assistant|>", "<|end|>"),
        _TURNS
        % ("<|{{ m.role }}|>\n{{ m.content }}<|end|>\n", "<|assistant|>\n{% else %}<|endoftext|>"),
        "<|end|>",
        adds_bos=False,
    ),
    "granite": Text(
        "bytes",
        ("<|pad|>", "<|end_of_text|>", "<|role|>", "<|said|>"),
        _TURNS
        % (
            "<|role|>{{ m.role }}<|said|>{{ m.content }}<|end_of_text|>\n",
            "<|role|>assistant<|said|>",
        ),
        "<|end_of_text|>",
        adds_bos=False,
    ),
    "smollm3": Text(
        "split", _QWEN, _DATE + _CHATML, "<|im_end|>", adds_bos=False, home="chat_template.jinja"
    ),
    "gemma3": Text(
        "gemma",
        ("<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"),
        "{{ bos_token }}"
        + _TURNS
        % (
            "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
            "{{ m.content | trim }}<end_of_turn>\n",
            "<start_of_turn>model\n",
        ),
        "<end_of_turn>",
    ),
    "olmo2": Text(
        "split",
        ("<|pad|>", "<|endoftext|>"),  # the roles' marks are plain text, as in OLMo 2's template
        "{{ eos_token }}"
        + _TURNS
        % (
            "<|{{ m.role }}|>\n{{ m.content }}{{ eos_token if m.role == 'assistant' }}{{ '\\n' }}",
            "<|assistant|>\n",
        ),
        "<|endoftext|>",
        adds_bos=False,
    ),
    "glm": Text(
        "split",
        ("[gMASK]", "<|endoftext|>", "<sop>", "<|user|>", "<|assistant|>"),
        "[gMASK]<sop>" + _TURNS % ("<|{{ m.role }}|>\n{{ m.content }}", "<|assistant|>"),
        "<|user|>",  # nothing closes a turn but the opening of the next
        adds_bos=False,
    ),
}
TEXTS["gemma2"] = TEXTS["gemma4"] = TEXTS["gemma3"]
TEXTS["ministral3"] = replace(TEXTS["mistral"], kind="split", home="chat_template.jinja")
TEXTS["olmo3"] = TEXTS["lfm2"] = TEXTS["qwen3_5"] = TEXTS["qwen2"]
TEXTS["granitemoe"] = TEXTS["granitemoeshared"] = TEXTS["granite"]
TEXTS["olmoe"] = TEXTS["qwen3_moe"] = TEXTS["lfm2_moe"] = TEXTS["qwen2"]
TEXTS["granite4"] = replace(TEXTS["granite"], kind="split", home="chat_template.jinja")


def corpus_texts(name):
    file = Path(qexport.__file__).parent / "data" / "corpus" / f"{name}.jsonl"
    records = [json.loads(line) for line in file.read_text().splitlines()]
    return [r.get("text") or "\n".join(m["content"] for m in r["messages"]) for r in records]


def _training_text():
    """Plain ASCII, so that any other character takes several tokens."""
    return [text.encode("ascii", "ignore").decode() for text in corpus_texts("evaluation")[1:7]]


def _specials(text):
    spare = [f"<spare{n}>" for n in range(SPECIAL_TOKENS - 1)]
    return [*[*text.tokens, *spare][: SPECIAL_TOKENS - 1], "<unk>"]


def _byte_level(text):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=text.kind == "split"))
    to_int8 = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=text.kind == "bytes")
    split = [pre_tokenizers.Split(Regex(_WORDS), "isolated")] * (text.kind == "split")
    inner.pre_tokenizer = pre_tokenizers.Sequence([*split, to_int8])
    inner.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8,
        special_tokens=_specials(text),
        initial_alphabet=to_int8.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator(_training_text(), trainer)
    return inner


def _sentencepiece(text):
    """`prepend` is the older spelling, `metaspace` the newer; `gemma` adds no leading space."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    first = [*_specials(text), *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8, special_tokens=first, show_progress=False
    )
    learner.train_from_iterator(_training_text(), trainer)
    learned = json.loads(learner.to_str())["model"]
    merges = [tuple(pair) for pair in learned["merges"]]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE(learned["vocab"], merges, unk_token="<unk>", byte_fallback=True)
    )
    inner.add_special_tokens(_specials(text))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.normalizer = normalizers.Replace(" ", "▁")
    if text.kind == "prepend":
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), inner.normalizer])
        steps.append(decoders.Strip(" ", 1, 0))
    elif text.kind == "metaspace":
        inner.normalizer = None
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.ByteFallback(), decoders.Metaspace(prepend_scheme="first", split=False)]
    inner.decoder = decoders.Sequence(steps)
    return inner


def _sentencepiece_model():
    """Llama 2's checkpoints may have this file alone."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(_training_text()).splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY - 8,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **{"bos_id": 0, "eos_id": 1, "unk_id": 2},
    )
    return model.getvalue()


@functools.cache
def _tokenizer(text):
    if text.kind == "model":
        return "tokenizer.model", _sentencepiece_model()
    inner = _byte_level(text) if text.kind in ("bytes", "split") else _sentencepiece(text)
    if text.adds_bos:
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{text.tokens[0]} $A", special_tokens=[(text.tokens[0], 0)]
        )
    return "tokenizer.json", inner.to_str().encode()


def save(family, folder):
    text = TEXTS[family]
    name, content = _tokenizer(text)
    (folder / name).write_bytes(content)
    settings = {"tokenizer_class": text.tokenizer_class, "eos_token": text.tokens[1]}
    settings |= {"bos_token": text.tokens[0], "add_bos_token": True} if text.adds_bos else {}
    if text.home == "tokenizer_config.json":
        settings["chat_template"] = text.template
    else:
        (folder / text.home).write_text(text.template)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
