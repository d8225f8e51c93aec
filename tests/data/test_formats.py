"""Files and folders as they are really saved, and the limit for one record."""

import gzip
import json
import tracemalloc

import datasets
import pyarrow.feather
import pyarrow.parquet
import pytest

from qexport.config.loader import load_config
from qexport.data import formats
from qexport.errors import InputError
from tests.support.documents import CHAT, FILES, TEXTS, read

CARD = "---\nlicense: mit\n---\n# A card"


def lay_out(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.csv", 'remark\n"a\ntext\nb"\nc\n', ["a\ntext\nb", "c"]),
        ("a.csv", "content\na\ntext\nb\n", ["a", "text", "b"]),
        ("a.csv", "remark\na\ntext\nbody\n", ["a", "text", "body"]),
        ("a.csv", "Export,today\nid,text\n1,a\n", ["a"]),
        ("a.csv", "Export\n\nbody\na\n", ["a"]),
        ("a.tsv", "text\nOne, two\n", ["One, two"]),
        ("a.tsv", 'id\ttext\n1\t"So," I said.\n2\t"Open\n', ['"So," I said.', '"Open']),
        ("a.jsonl", '\ufeff{"text": "a"}\n\ufeff{"text": "b"}', ["a", "b"]),
        ("a.json", '{"prompts": ["a", "b"]}', ["a", "b"]),
        ("a.json", '[{"content": "a"}, {"content": "b"}]', ["a", "b"]),
        ("a.json", '[{"text": "a", "n": NaN},\n{"text": "b\\udc00"},\n]', ["a", "b?"]),
    ],
)
def test_awkward_files(tmp_path, name, content, documents):
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name) == documents


@pytest.mark.parametrize("column", [None, "text"])
def test_a_data_row_is_not_taken_for_the_header(tmp_path, column):
    (tmp_path / "a.csv").write_text("kind,remark\ncode,x = 1\ntext,Some words\ncode,y = 2\n")
    with pytest.raises(InputError, match=r"one of \['kind', 'remark'\]"):
        read(tmp_path / "a.csv", column=column)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_wide_text_without_a_bom(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("text\n" + "Прилив" * 99, encoding=encoding)
    assert read(tmp_path / "a.csv") == ["Прилив" * 99]


@pytest.mark.parametrize("name", ["a.jsonl", "b.JSON", "e.csv"])
def test_compressed_shards(tmp_path, name):
    packed = gzip.compress(FILES[name].encode("utf-16"))
    (tmp_path / f"{name}.gz").write_bytes(packed)
    (tmp_path / "z.txt.gz").write_bytes(gzip.compress(b"two ") + gzip.compress(b"members"))
    assert read(tmp_path) == [*TEXTS, "two members"]
    (tmp_path / f"{name}.gz").write_bytes(packed[:-20])
    with pytest.raises(InputError, match=f"{name}.gz"):
        read(tmp_path)


def test_a_missing_shard_is_not_looked_for_on_the_hub(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "model: {id: a/b}\ntarget: {soc: SM8650}\ncalibration: {data: data/a.json.gz}"
    )
    assert load_config(tmp_path / "a.yaml").calibration.data == str(tmp_path / "data/a.json.gz")


def test_save_to_disk(tmp_path):
    train, test = (datasets.Dataset.from_dict({"text": texts}) for texts in (TEXTS, ["held out"]))
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path, num_shards={"train": 2})
    datasets.load_from_disk(tmp_path / "train").map(lambda row: {"text": "cached"})
    assert list((tmp_path / "train").glob("cache-*.arrow"))
    assert read(tmp_path) == read(tmp_path / "train") == TEXTS
    assert read(tmp_path, split="test") == ["held out"]
    with pytest.raises(InputError, match=r"no split 'dev'.*\['train', 'test'\]"):
        read(tmp_path, split="dev")


@pytest.mark.parametrize(
    ("files", "split", "documents"),
    [
        ({"README.md": CARD, "a.txt": "a", "LICENSE.txt": "MIT"}, "train", ["a"]),
        ({"README.md": "About", "dataset_infos.json": "{", "data/a.json": '["a"]'}, "train", ["a"]),
        ({"README.md": "About", "metadata.json": "{", "a.md": "a"}, "train", ["About", "a"]),
        ({"README.md": CARD, "test-0.txt": "a", "train-0.txt": "b"}, "train", ["b"]),
        ({"test/0.txt": "a", "train/0.txt": "b"}, "test", ["a"]),
        ({"test/0.txt": "a", "train/0.txt": "b"}, "train", ["a", "b"]),
    ],
)
def test_what_is_data_in_a_folder(tmp_path, files, split, documents):
    lay_out(tmp_path, files)
    assert read(tmp_path, split=split) == documents


@pytest.fixture
def small_limit(monkeypatch):
    from qexport.data.formats import arrow, csv, json

    for module in (formats, arrow, csv, json):
        monkeypatch.setattr(module, "MAX_RECORD", 100_000)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("layout", ["array", "object", "values"])
def test_json_past_the_limit_is_streamed(tmp_path, small_limit, layout, indent):
    texts = [f'{n}: NaN, "é" \\ud83d 😀' * (n % 9 + 1) for n in range(2000)]
    rows = [{"text": text + "\udc00", "id": 1 << 70, "score": float("nan")} for text in texts]
    values = {"array": [rows], "object": [{"tags": ["a"], "data": rows}], "values": rows}[layout]
    content = "\n".join(json.dumps(value, indent=indent) for value in values)
    (tmp_path / "a.json").write_text(content)
    assert read(tmp_path / "a.json") == [text + "?" for text in texts]
    (tmp_path / "a.json").write_text(content[:-30])
    with pytest.raises(InputError, match="2000 is not JSON"):
        read(tmp_path / "a.json")


HUGE = {"messages": CHAT * 30_000}
TOO_LARGE = {
    "line.jsonl": lambda: '{"text": "a"}\n' + json.dumps(HUGE),
    "bare.jsonl": lambda: json.dumps(HUGE["messages"]),
    "array.json": lambda: json.dumps([{"text": "a" * 2_000_000}]),
    "indented.json": lambda: json.dumps({"chat": CHAT * 30_000}, indent=1),
    "line.csv": lambda: "text\n" + "a" * 2_000_000,
    "cell.tsv": lambda: 'text\n"' + ("a" * 999 + "\n") * 2000 + '"',
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_huge_record_is_refused_before_it_is_held(tmp_path, small_limit, name):
    size = (tmp_path / name).write_text(TOO_LARGE[name]())
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=rf"{name}(:|, record )\d: .* limit of 100,000"):
            read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "write"),
    [("a.parquet", pyarrow.parquet.write_table), ("a.arrow", pyarrow.feather.write_feather)],
)
def test_a_huge_row_is_refused_but_a_huge_image_is_not(tmp_path, small_limit, name, write):
    write(pyarrow.table({"text": ["a", "b" * 150_000]}), tmp_path / name)
    with pytest.raises(InputError, match=r"row 2: .* over the limit"):
        read(tmp_path / name)
    write(pyarrow.table({"text": ["a"], "image": [b"b" * 150_000]}), tmp_path / name)
    assert read(tmp_path / name) == ["a"]
