import json
import random

import pyarrow.parquet
import pytest

from qexport.checkpoint.text_files import TextFiles
from qexport.errors import InputError
from qexport.text import tokenizer as tokenizing
from qexport.text.chat import Chat
from tests.helpers import reference_tokenizer
from tests.support.documents import CHAT, FILES, TEXTS, read
from tests.tiny_text import corpus_texts


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_every_format_gives_the_same_documents(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding=encoding, newline=newline)
    assert read(tmp_path / name) == TEXTS


def test_parquet_a_named_column_and_a_folder(tmp_path):
    table = pyarrow.table({"body": TEXTS, "other": [1, 2, 3]})
    (tmp_path / "deep").mkdir()
    pyarrow.parquet.write_table(table, tmp_path / "deep" / "z.parquet")
    (tmp_path / "a.txt").write_text("\nplain\n\ntext\n  \n")
    (tmp_path / ".hidden.txt").write_text("no")
    assert read(tmp_path, column="Body") == ["plain\n\ntext", *TEXTS]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        CHAT,
        {"prompt": "Hi", "completion": "Hello"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
    ],
)
@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_chats(tmp_path, record, suffix):
    lines = json.dumps([record] * 2) if suffix == ".json" else f"{json.dumps(record)}\n" * 2
    (tmp_path / f"chat{suffix}").write_text(lines)
    assert read(tmp_path / f"chat{suffix}") == [Chat(CHAT)] * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": oops}\n{"text": "b"}\n', "line 3 is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "cut', "line 2 is not JSON"),
        ("a.jsonl", b'{"a": "x", "b": "y"}', r"a.jsonl:1: .* set column to one of \['a', 'b'\]"),
        ("a.jsonl", b'{"messages": [{"content": "x"}]}', "lacks a role"),
        ("a.csv", b"text\none, two\n", "line 2: more cells"),
        ("a.csv", b"id\n1\n2\n", "there is no text"),
        ("a.txt", b"caf\xe9 au lait", "Save it as UTF-8"),
        ("a.parquet", b"not parquet at all", "a.parquet"),
    ],
)
def test_bad_data_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["big.jsonl", "big.txt"])
def test_only_as_much_as_is_needed_is_read(project, name):
    lines = "".join(json.dumps({"text": text}) + "\n" for text in corpus_texts("calibration"))
    (project.folder / name).write_bytes(lines.encode() * 4 + b"\xff\xfe broken")
    report = project.run(f"calibration.data={project.folder / name}", until="load")
    assert report.warnings == []


def test_too_little_calibration_text_stops_the_run(project):
    file, text = project.folder / "a.txt", corpus_texts("evaluation")[1]
    file.write_text(text[:1500])
    (warning,) = project.run(f"calibration.data={file}", until="load").warnings
    assert "calibration.data: too little text" in warning
    for content, cause in ((text[:300], "Give it at least 512"), (" \n", "has no text")):
        file.write_text(content)
        with pytest.raises(InputError, match=cause):
            project.run(f"calibration.data={file}", "evaluation.tokens=0")
    with pytest.raises(InputError, match=r"calibration\.tokens: 16 tokens are too few"):
        project.run("calibration.tokens=16")


def test_the_built_in_texts_share_and_repeat_nothing():
    def phrases(name):
        words = " ".join(corpus_texts(name)).split()
        return [tuple(words[at : at + 16]) for at in range(len(words) - 15)]

    calibration, evaluation = phrases("calibration"), phrases("evaluation")
    assert not set(calibration) & set(evaluation)
    for found, words in ((calibration, 15_000), (evaluation, 6000)):
        assert len(set(found)) > max(0.99 * len(found), words)


@pytest.mark.parametrize("family", ["llama", "llama2", "llama3", "gemma3", "phi3"])
def test_a_long_text_is_tokenized_in_pieces_to_the_same_tokens(checkpoint, family, monkeypatch):
    words = ["the", "ferry", " ", "\n\n", "left", "9:05", "Größe", "日本語", "🙂", "</s>", "    "]
    text = " ".join(random.Random(0).choices(words, k=3000))
    wanted = reference_tokenizer(checkpoint(family)).encode(text, add_special_tokens=False)
    monkeypatch.setattr(tokenizing, "_PIECE", 500)
    monkeypatch.setattr(tokenizing, "_MARGIN", 50)
    tokenizer = tokenizing.Tokenizer(TextFiles(checkpoint(family)), 512)
    assert tokenizer.encode(text) == wanted
    start, _ = tokenizer.encode_with_offsets(text, most=100)
    assert start == wanted[: len(start)] and 100 <= len(start) < len(wanted) / 10


def test_more_text_than_the_memory_holds_is_refused(project):
    with pytest.raises(InputError, match="--max-memory: this much text needs"):
        project.run("calibration.tokens=16000000", max_memory=2 << 30, until="plan")
    project.run("calibration.tokens=1000000", max_memory=2 << 30, until="plan")
