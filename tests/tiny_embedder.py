"""Tiny random embedding models, which sentence-transformers itself saves."""

import tokenizers
import torch
import transformers
from tokenizers import normalizers, pre_tokenizers, processors, trainers

from tests import tiny, tiny_text

LENGTH = 32
PREFIXES = {"query": "query: ", "document": "passage: "}
TEXTS = [
    "When does the ferry leave?",
    "  Größe, NAÏVE\n日本語 🙂",
    "a",
    "The harbour was quiet, and the nets were drying in the sun. " * 9,
]
_SHAPE = {
    "vocab_size": tiny_text.VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}


def _encoder(model_type, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SHAPE)
    model = transformers.AutoModel.from_config(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "LayerNorm.weight" in name:
            parameter.uniform_(0.5, 1.5)[[7, 40]] = torch.tensor([6, 0.1])  # outlier channels
        else:
            is_linear = parameter.dim() == 2 and "embeddings" not in name
            parameter.normal_(0, parameter.shape[1] ** -0.5 if is_linear else 0.2)
    model.save_pretrained(folder)

    if model_type == "bert":
        pad, unknown, first, last = specials = "[PAD]", "[UNK]", "[CLS]", "[SEP]"
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token=unknown))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer, trainer = (
            pre_tokenizers.BertPreTokenizer(),
            trainers.WordPieceTrainer,
        )
        options = {}
    else:
        first, pad, last, unknown = specials = "<s>", "<pad>", "</s>", "<unk>"
        tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram())
        tokenizer.pre_tokenizer, trainer = pre_tokenizers.Metaspace(), trainers.UnigramTrainer
        options = {"unk_token": unknown}
    options |= {"vocab_size": 500, "special_tokens": list(specials), "show_progress": False}
    tokenizer.train_from_iterator([tiny_text.corpus_texts("calibration")[0]], trainer(**options))
    ids = [(token, tokenizer.token_to_id(token)) for token in (first, last)]
    tokenizer.post_processor = processors.TemplateProcessing(f"{first} $A {last}", None, ids)
    tokenizer.enable_padding(length=LENGTH, pad_id=tokenizer.token_to_id(pad))  # as MiniLM's does
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=pad)
    wrapped.save_pretrained(folder)


def _decoder(model_type, folder):
    """As Qwen3-Embedding is: it has no head, and its tokenizer closes every text."""
    model = tiny.make_model(model_type)
    model.model.save_pretrained(folder)
    tiny_text.save(model_type, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    closing = [(tokenizer.eos_token, tokenizer.eos_token_id)]
    processor = processors.TemplateProcessing(f"$A {tokenizer.eos_token}", None, closing)
    options = {"pad_token": tokenizer.eos_token, "padding_side": "left"}
    backend = tokenizer.backend_tokenizer
    backend.post_processor = processor
    for file in (*folder.glob("token*"), *folder.glob("*.jinja")):
        file.unlink()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(
        folder
    )


def save_embedder(model_type, folder):
    """BERT takes the mean and has a dense layer, XLM-R the first token, and Qwen3 the last."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    (_decoder if model_type == "qwen3" else _encoder)(model_type, folder / "body")
    mode = {"bert": "mean", "xlm-roberta": "cls", "qwen3": "lasttoken"}[model_type]
    steps = [modules.Transformer(str(folder / "body"), max_seq_length=LENGTH)]
    steps += [modules.Pooling(96, mode), *[modules.Dense(96, 64)] * (model_type == "bert")]
    steps += [modules.Normalize()] * (model_type != "xlm-roberta")
    SentenceTransformer(modules=steps, prompts=PREFIXES, device="cpu").save(
        str(folder / "model"), create_model_card=False
    )
    return folder / "model"


def reference_vectors(folder, texts, prompt_name=None):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu")
    return model.encode(texts, prompt_name=prompt_name, convert_to_tensor=True, batch_size=1)


def worst_error(found, wanted):
    """The largest distance between two vectors, against the wanted one's length."""
    return float(((torch.as_tensor(found) - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
