"""Evaluation sets with pictures, in the layouts in which they are published. Rows are made up."""

import base64

import datasets
import pandas
import pyarrow.parquet
import pytest
from PIL import Image

from qexport.config.schema import Evaluation
from qexport.data.prompts import read_prompts
from qexport.data.records import Fields
from qexport.errors import InputError
from qexport.text.pictures import MARK, open_picture, pictures_of
from tests.tiny_vision import save_picture

ASK = "\n\nAnswer with the letter of the right choice."


@pytest.fixture
def pictures(tmp_path):
    return [save_picture(tmp_path / f"{n}.png", 9 + n, 9).read_bytes() for n in range(4)]


def read(file, **settings):
    """Give each prompt's text, pictures and right answers."""
    fields = Fields(takes_pictures=True)
    prompts = read_prompts(Evaluation(prompts=str(file), **settings), fields)
    assert not fields.dropped
    return [
        (p.chat.messages[-1]["content"], pictures_of(p.chat), p.expected.texts) for p in prompts
    ]


def parquet(folder, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "test.parquet")
    return folder / "test.parquet"


def test_mmmu_as_the_datasets_library_writes_it(tmp_path, pictures):
    row = {
        "id": "validation_Art_1",
        "question": "Is <image 2> newer? Look at <image 2> again.",
        "options": "['<image 1>', 'No']",
        "explanation": "See <image 3>.",
        **{f"image_{n + 1}": {"bytes": pictures[n], "path": f"a_{n}.png"} for n in range(3)},
        "image_4": None,
        "img_type": "['Paintings']",
        "answer": "B",
        "topic_difficulty": "Easy",
        "question_type": "multiple-choice",
        "subfield": "Fine Art",
    }
    is_open = {"question": "<image 1> Who?", "options": "[]", "answer": "Ama", "explanation": ""}
    table = datasets.Dataset.from_list([row, row | is_open | {"image_2": None, "image_3": None}])
    for n in range(1, 4):
        table = table.cast_column(f"image_{n}", datasets.Image())
    table.to_parquet(tmp_path / "test.parquet")
    text = f"Is {MARK} newer? Look at <image 2> again.\n\nA. {MARK}\nB. No{ASK}"
    assert read(tmp_path / "test.parquet") == [
        (text, [pictures[1], pictures[0]], ["B"]),
        (f"{MARK} Who?", pictures[:1], ["Ama"]),
    ]


def test_vlmevalkit(tmp_path, pictures):
    first, second = (base64.b64encode(picture).decode() for picture in pictures[:2])
    row = {"question": "Which?", "hint": None, "A": "North", "B": "South", "C": None, "answer": "A"}
    row |= {"category": "scene", "l2-category": "coarse_perception", "comment": "Seen at dusk"}
    rows = [
        row | {"index": 1001, "image": 1},
        row | {"index": 1, "image": first, "hint": "It is red."},
        row | {"index": 2, "image": [first, second], "image_path": ["a.jpg", "b.jpg"]},
    ]
    pandas.DataFrame(rows).to_csv(tmp_path / "set.tsv", sep="\t", index=False)
    options = f"\n\nA. North\nB. South{ASK}"
    assert read(tmp_path / "set.tsv") == [
        (f"{MARK}Which?{options}", pictures[:1], ["A"]),
        (f"{MARK}It is red.\n\nWhich?{options}", pictures[:1], ["A"]),
        (f"{MARK * 2}Which?{options}", pictures[:2], ["A"]),
    ]


def test_other_published_layouts(tmp_path, pictures):
    held, asked = {"bytes": pictures[0], "path": None}, {"question": "How many?"}
    decoded = {"image": "images/1.jpg", "decoded_image": held, "answer": "2"}
    votes = [{"answer": "2", "answer_confidence": "yes", "answer_id": n} for n in (1, 2)]
    science = {
        "choices": ["one", "two"],
        "answer": 1,
        "solution": "Count them.",
        "lecture": "On sums",
    }
    for row, text, answer in [
        (
            asked | decoded | {"pid": "1", "query": "Be exact. How many?"},
            f"{MARK}Be exact. How many?",
            "2",
        ),
        (decoded | {"question": "<image1> or <image2>?"}, f"{MARK} or <image2>?", "2"),
        (asked | {"image": held, "answers": votes, "question_types": ["a table"]}, None, "2"),
        (asked | {"img": pictures[0], "answer": "2"}, None, "2"),
        (asked | {"figure": [[pictures[0]]], "answer": "2"}, None, "2"),
        ({"images": [held], "texts": [{"user": "How many?", "assistant": "2"}]}, None, "2"),
        ({"question": "<|image_1|>\nHow many?", "images": [held], "answer": "2"}, None, "2"),
        (asked | science | {"image": held}, f"{MARK}How many?\n\nA. one\nB. two{ASK}", "B"),
    ]:
        wanted = text or f"{MARK}How many?", pictures[:1], [answer]
        assert read(parquet(tmp_path, [row])) == [wanted], row.keys()


def test_each_spelling_of_base64(tmp_path):
    content = save_picture(tmp_path / "a.jpg", 31, 9).read_bytes()
    plain = base64.b64encode(content)
    for cell in (
        plain,
        str(plain),
        base64.encodebytes(content).decode(),
        base64.urlsafe_b64encode(content).decode().rstrip("="),
        f"data:application/octet-stream;base64,{plain.decode()}",
    ):
        row = {"question": "Which?", "scan": cell, "answer": "north"}
        assert read(parquet(tmp_path, [row]))[0][1] == [content]


@pytest.mark.parametrize("suffix", ["gif", "bmp", "tiff"])
def test_the_formats_of_scans_and_old_pages(tmp_path, suffix):
    Image.new("RGB", (3, 2), "red").save(file := tmp_path / f"a.{suffix}")
    assert open_picture(file.read_bytes()).tobytes() == b"\xff\0\0" * 6


def test_a_path_may_start_at_the_folder_of_images(tmp_path, jsonl):
    (folder := tmp_path / "coco").mkdir()
    picture = save_picture(folder / "a.png", 9, 9)
    file = jsonl([{"image": "a.png", "question": "Which?", "answer": "north"}])
    assert read(file, images=str(folder))[0][1] == [picture]


LONG = "word " * 20_000
ASKED = {"question": "Which?", "answer": "north"}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (ASKED | {"image": "QUJD" * 20_000}, "nor a whole picture in base64"),
        (ASKED | {"image": f"{LONG}.png"}, "cannot be read"),
        (ASKED | {"image": f"https://example.invalid/{LONG}"}, "fetches no picture"),
        (ASKED | {"question": "Is <image 1> red?"}, "the record has no picture"),
        (ASKED | {LONG: "Some more words"}, "would never see"),
        (ASKED | {"question": [LONG, 1]}, "neither text nor a chat"),
        (ASKED | {"question": f"<|user|>{LONG}"}, "a chat template's marks"),
        (ASKED | {"answer": list(range(20_000))}, "one answer or several"),
        ({f"{n}{LONG}": "a" for n in range(40)}, "which field is the question"),
        ({"question": "Which?", LONG: "a"}, "no expected answer"),
        ([{"role": LONG, "content": "Hi"}], "ends the question"),
        ([{"role": "user", "content": ["Hi", {"type": LONG}]}], "a part of the type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_message_never_has_a_whole_cell(prepare, vision_checkpoint, jsonl, record, cause):
    try:
        texts = prepare(vision_checkpoint(), evaluation={"prompts": jsonl([record])}).texts
        message = "\n".join(texts.faults + texts.warnings)
    except InputError as error:
        message = str(error)
    assert cause in message
    assert len(message) < 2500
