"""Records as published data sets spell them."""

import json

import pandas
import pyarrow.parquet
import pytest

from qexport.config.schema import Data, Evaluation
from qexport.data.expected import Expected
from qexport.data.prompts import Prompt, read_prompts
from qexport.data.readers import read_documents
from qexport.data.records import Fields
from qexport.text.chat import Chat
from tests.support.documents import read

SYSTEM = {"role": "system", "content": "Be brief."}
ASKED = {"role": "user", "content": "When is high water?"}
ANSWERED = {"role": "assistant", "content": "At six."}
WRONG = {"role": "assistant", "content": "I have no idea."}
Q, A = ASKED["content"], ANSWERED["content"]
TOOLS = [{"type": "function", "function": {"name": "tides", "description": "Today's tides"}}]
CALL = {"type": "function", "function": {"name": "tides", "arguments": {"pier": "north"}}}
CALLED = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "06:00"}


def write(folder, *records):
    (folder / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "a.jsonl"


def fields_of(file):
    fields = Fields()
    list(read_documents(Data(data=str(file)), "calibration.data", 1000, fields))
    return fields


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"prompt": Q, "answer": A}, [ASKED, ANSWERED]),
        ({"prompt": Q, "answer": None, "output": A}, [ASKED, ANSWERED]),
        ({"Question": Q, "Answer": A, "tags": []}, [ASKED, ANSWERED]),
        ({"question": Q, "answers": {"text": [A], "answer_start": [3]}}, [ASKED, ANSWERED]),
        ({"question": Q, "answer": 6}, [ASKED, {"role": "assistant", "content": "6"}]),
        ({"input": Q, "output": A}, [ASKED, ANSWERED]),
        ({"instruction": Q, "input": float("nan"), "output": A}, [ASKED, ANSWERED]),
        (
            {"instruction": "When?", "context": "A table", "response": A},
            [{"role": "user", "content": "A table\n\nWhen?"}, ANSWERED],
        ),
        ({"instruction": Q, "output": A, "history": [[Q, A]]}, [ASKED, ANSWERED] * 2),
        ({"system": "Be brief.", "prompt": Q}, [SYSTEM, ASKED]),
        ({"system_prompt": "Be brief.", "messages": [ASKED]}, [SYSTEM, ASKED]),
        ({"system": "Be brief.", "messages": [SYSTEM, ASKED]}, [SYSTEM, ASKED]),
        ({"prompt": Q, "chosen": A, "rejected": "I have no idea."}, [ASKED, ANSWERED]),
        ({"prompt": [ASKED], "chosen": [ANSWERED], "rejected": [WRONG]}, [ASKED, ANSWERED]),
        ({"prompt": Q, "chosen": [SYSTEM, ASKED, ANSWERED]}, [SYSTEM, ASKED, ANSWERED]),
        ({"chosen": [ASKED, ANSWERED], "rejected": [ASKED, WRONG]}, [ASKED, ANSWERED]),
        ({"conversations": [ASKED], "chosen": {"from": "gpt", "value": A}}, [ASKED, ANSWERED]),
        ({"prompt": Q, "messages": [ASKED, ANSWERED]}, [ASKED, ANSWERED]),
        ([{"from": "human", "value": Q}, {"from": "gpt", "value": A}], [ASKED, ANSWERED]),
        ({"messages": {"role": ["user", "assistant"], "content": [Q, A]}}, [ASKED, ANSWERED]),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": Q}]}]}, [ASKED]),
    ],
)
def test_a_chat_is_read_whole_and_without_a_warning(tmp_path, record, messages):
    file = write(tmp_path, record, record)
    assert read(file) == [Chat(messages)] * 2
    assert fields_of(file).unused_text == set()


def test_tool_calls_in_each_spelling(tmp_path):
    quoted = {"name": "tides", "arguments": '{"pier": "north"}'}
    call = {"role": "assistant", "content": None, "tool_calls": [CALL | {"function": quoted}]}
    sharegpt = [
        {"from": "function_call", "value": json.dumps(CALL["function"])},
        {"from": "observation", "value": "06:00"},
    ]
    file = write(
        tmp_path,
        {"tools": TOOLS, "messages": [call, RESULT]},
        {"tools": json.dumps(TOOLS), "conversations": sharegpt},
    )
    assert read(file) == [Chat([CALLED, RESULT], TOOLS)] * 2


def test_a_chat_survives_parquet_and_pandas(tmp_path):
    other = {"type": "function", "function": {"name": "wind", "arguments": {"hour": 6}}}
    messages = [
        ASKED,
        CALLED | {"tool_calls": [CALL, other], "reasoning_content": "Look it up."},
        RESULT | {"name": "tides", "tool_call_id": "7"},
    ]
    rows = [{"messages": messages, "tools": TOOLS}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    pandas.DataFrame(rows).to_csv(tmp_path / "b.csv")
    assert read(tmp_path) == [Chat(messages, TOOLS)] * 2

    pyarrow.parquet.write_table(pyarrow.table({"messages": [[ASKED, CALLED]]}), tmp_path / "c")
    pandas.read_parquet(tmp_path / "c").to_csv(tmp_path / "numpy.csv")
    assert "array(" in (tmp_path / "numpy.csv").read_text()
    assert read(tmp_path / "numpy.csv") == [Chat([ASKED, CALLED])]


def test_unused_text_is_told_from_ids_and_labels(tmp_path):
    turn = ASKED | {"remark": "Asked in a hurry"}
    record = {"ID": "a 1b", "n": 3, "lang": "en", "Notes": "Checked by hand", "Messages": [turn]}
    unused = {"Notes", "Messages.remark"}
    expected = Fields({"Messages"}, {"ID", "n", "lang"} | unused, unused)
    assert fields_of(write(tmp_path, record)) == expected


def test_prompts_and_what_they_expect(tmp_path):
    file = write(
        tmp_path,
        {"prompt": Q, "expected": "six"},
        {"ask": Q, "Expected": {"hour": 6}},
        {"messages": [SYSTEM, ASKED, ANSWERED], "tools": TOOLS},
    )
    assert read_prompts(Evaluation(prompts=str(file)), Fields()) == [
        Prompt(Chat([ASKED]), Expected(["six"])),
        Prompt(Chat([ASKED]), Expected(['{"hour": 6}'])),
        Prompt(Chat([SYSTEM, ASKED], TOOLS), Expected([A])),
    ]


@pytest.mark.parametrize("name", ["prompts.txt", "prompts.csv"])
def test_a_list_of_prompts_keeps_its_first(tmp_path, name):
    (tmp_path / name).write_text(f"{Q}\n\n {Q}\n")
    assert (
        read_prompts(Evaluation(prompts=str(tmp_path / name)), Fields())
        == [Prompt(Chat([ASKED]), None)] * 2
    )
