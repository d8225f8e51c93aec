"""All that a task's record holds for the model reaches it, or the run stops."""

import base64
import json

import pyarrow.parquet
import pytest

from qexport.config.schema import Evaluation
from qexport.data.prompts import read_prompts
from qexport.data.records import Fields
from qexport.errors import InputError
from qexport.evaluate import task
from qexport.text.pictures import MARK, pictures_of
from qexport.text.tool_calls import Call
from tests.tiny_vision import save_picture

ASKED = {"role": "user", "content": "When is high water?"}
TIDES = {"name": "tides", "arguments": {"pier": "north"}}
WIND = {"name": "wind", "arguments": {}}
RECORD = {"question": "Which pier is this?", "answer": "north"}


def read(file, takes_pictures=True, **settings):
    fields = Fields(takes_pictures=takes_pictures)
    return read_prompts(Evaluation(prompts=str(file), **settings), fields), sorted(fields.dropped)


def chat(*turns, **fields):
    return {"messages": list(turns), "expected": "six"} | fields


@pytest.mark.parametrize("role", ["tool_call", "Tool-Call", "function_call", "tool_use"])
def test_calls_that_are_turns_of_their_own(jsonl, role):
    calls = [{"role": role, "content": json.dumps(call)} for call in (TIDES, WIND)]
    reply = {"role": "assistant", "content": "Let me see."}
    results = [{"role": "tool_response", "content": text} for text in ("06:00", "calm")]
    records = [{"messages": [ASKED, *calls]}, chat(ASKED, reply, *calls, *results)]
    (calling, answering), dropped = read(jsonl(records))
    assert calling.chat.messages == [ASKED]
    assert calling.expected.calls == [Call(**TIDES), Call(**WIND)]
    _, assistant, *tools = answering.chat.messages
    assert assistant == reply | {
        "tool_calls": [{"type": "function", "function": call} for call in (TIDES, WIND)]
    }
    assert ([turn["role"] for turn in tools], dropped) == (["tool", "tool"], [])


def test_a_closing_turn_of_an_unknown_role_is_refused(jsonl):
    with pytest.raises(InputError, match="role 'agent'"):
        read(jsonl([{"messages": [ASKED, {"role": "agent", "content": "At six."}]}]))


def picture_layouts(content):
    text = base64.b64encode(content).decode()
    question = {"type": "text", "text": RECORD["question"]}
    anthropic = {"type": "image", "source": {"type": "base64", "data": text}}
    gemini = [{"inline_data": {"mime_type": "image/png", "data": text}}, question]
    ollama = {"role": "user", "content": RECORD["question"], "images": [text]}
    return [
        *(RECORD | {name: "pier.png"} for name in ("file_name", "Photo", "scan", "id", "input")),
        RECORD | {"upload": "pier"},
        RECORD | {"image_1": "pier.png", "image_2": None},
        RECORD | {"media": [{"type": "image", "path": "pier.png"}]},
        RECORD | {"views": {"front": "pier.png"}},
        RECORD | {"image": {"path": "pier.png", "format": "PNG", "width": 9}},
        RECORD | {"blob": text},
        RECORD | {"uri": f"data:image/png;base64,{text}"},
        RECORD | {"image": text, "file_name": "pier.png", "source": "lost.png"},
        RECORD | {"image": "pier.png", "image_url": "https://example.invalid/pier.png"},
        chat({"role": "user", "content": [anthropic, question]}),
        chat({"role": "user", "parts": gemini}),
        chat({"role": "user", "content": [{"image": "pier.png"}, question]}),
        chat(ollama),
        [ollama, {"role": "assistant", "content": "north"}],
    ]


def test_pictures_are_found_by_their_content(tmp_path, jsonl):
    content = save_picture(tmp_path / "pier.png", 9, 9).read_bytes()
    (tmp_path / "pier").write_bytes(content)
    files = [jsonl([record], f"{n}.jsonl") for n, record in enumerate(picture_layouts(content))]
    table = pyarrow.Table.from_pylist([RECORD | {"decoded": {"bytes": content, "path": "x"}}])
    pyarrow.parquet.write_table(table, tmp_path / "task.parquet")
    for file in (*files, tmp_path / "task.parquet"):
        (prompt,), dropped = read(file)
        (found,) = pictures_of(prompt.chat)
        assert (found if isinstance(found, bytes) else found.read_bytes()) == content, file
        assert (prompt.chat.messages[0]["content"], dropped) == (MARK + RECORD["question"], [])
        assert prompt.expected
        assert read(file, takes_pictures=False)[1], file


def test_an_image_folder_is_read_from_its_metadata(tmp_path, jsonl):
    (tmp_path / "set" / "test").mkdir(parents=True)
    (tmp_path / "set" / "README.md").write_text("---\nlicense: mit\n---\n")
    file = save_picture(tmp_path / "set" / "test" / "pier.png", 9, 9)
    jsonl([RECORD | {"file_name": "pier.png"}], "set/test/metadata.jsonl")
    assert pictures_of(read(tmp_path / "set")[0][0].chat) == [file]


def test_a_file_name_may_be_the_answer(tmp_path, jsonl):
    save_picture(tmp_path / "logo.png", 9, 9)
    (prompt,), dropped = read(jsonl([{"question": "Rename logo.png", "answer": "logo.png"}]))
    assert (pictures_of(prompt.chat), prompt.expected.texts, dropped) == ([], ["logo.png"], [])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (RECORD | {"file_name": "lost.png"}, "lost.png cannot be read"),
        (RECORD | {"question": "<image>Which pier?"}, "the record has no picture"),
        ({"file_name": "lost.png", "label": "north"}, "has no question"),
    ],
)
def test_a_picture_or_its_question_is_missing(prepare, vision_checkpoint, jsonl, record, cause):
    with pytest.raises(InputError, match=cause):
        prepare(vision_checkpoint(), evaluation={"prompts": jsonl([record])})


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (RECORD | {"documents": [{"text": "The north pier is red."}]}, "documents"),
        (RECORD | {"Patient Notes": "Allergic to nuts"}, "Patient Notes"),
        (RECORD | {"readings": [3, 4, 5]}, "readings"),
        (RECORD | {"code": "x=1"}, "code"),
        (RECORD | {"clip": "horn.wav"}, "clip"),
        (RECORD | {"scan": "lost.png"}, "scan"),
        (RECORD | {"photo_url": "https://example.invalid/17"}, "photo_url"),
        (RECORD | {"tools": "tides, wind"}, "tools"),
        (RECORD | {"options": "a) north b) south"}, "options"),
        (RECORD | {"history": [{"role": "user", "content": "Ahoy"}]}, "history"),
        ({"prompt": "Which?", "context": "The red one", "expected": "north"}, "context"),
        ({"subject": "Pier shut", "body": "Since noon.", "label": "news"}, "subject"),
        (chat(ASKED | {"audio": "horn"}), "messages.audio"),
        (chat({"role": "system", "content": "Be brief."}, ASKED, system="Rhyme."), "system"),
    ],
)
def test_a_field_that_would_be_dropped_is_named_until_it_is_ignored(jsonl, record, name):
    settings = {"prompt_column": "body"} if "body" in record else {}
    assert read(file := jsonl([record]), **settings)[1] == [name]
    assert read(file, ignore_columns=name, **settings)[1] == []


def test_labels_and_explanations_may_go_unread(jsonl):
    labels = {"difficulty": "very hard", "source": "A book", "tags": ["a b"], "lang": "en", "n": 3}
    answers = {"explanation": "It is red.", "incorrect_answers": ["south pier"], "hint": None}
    assert read(jsonl([RECORD | labels | answers | {"topic_sentence": "which  pier"}]))[1] == []


def test_a_context_keeps_its_keys_and_numbers(jsonl):
    (prompt,), _ = read(jsonl([RECORD | {"context": {"depth": 12}}]))
    assert prompt.last_question.startswith('{"depth": 12}')


def test_a_part_of_a_turn_that_is_no_text_stops_the_run(prepare, jsonl):
    parts = [{"type": "input_audio", "input_audio": {"data": "AAAA"}}, {"text": "What is it?"}]
    record = [{"role": "user", "content": parts}, {"role": "assistant", "content": "A horn"}]
    assert "type 'input_audio'" in prepare(evaluation={"prompts": jsonl([record])}).faults


CALLED = {"role": "assistant", "content": "", "tool_calls": [TIDES]}
AGAIN = [ASKED, {"role": "assistant", "content": "High water?"}, ASKED]
ALL = "{% for m in messages %}{{ m.name }}{{ m.content }}{{ m.tool_calls }}<|im_end|>{% endfor %}"


@pytest.mark.parametrize(
    ("old", "new", "record", "kind"),
    [
        ("messages", "messages[-2:]", chat(*AGAIN), "user turns"),
        ("messages", "messages if m.role != 'assistant'", chat(*AGAIN), "assistant turns"),
        ("m.content", "m.content[:24]", chat(ASKED | {"content": "tide " * 9}), "user turns"),
        (
            "messages",
            "messages if m.role != 'system' or loop0",
            chat({"role": "system", "content": "简短"}, ASKED),
            "system turns",
        ),
        (
            "messages",
            "messages if m.role != 'tool'",
            chat(ASKED, CALLED, {"role": "tool", "content": "6"}),
            "tool turns",
        ),
        (
            "m.tool_calls",
            "m.tool_calls[0] if m.tool_calls",
            chat(ASKED, CALLED | {"tool_calls": [TIDES, TIDES]}, ASKED),
            "tool_calls",
        ),
        (
            "m.content",
            "m.content if not m.tool_calls",
            chat(ASKED, CALLED | {"content": "One moment."}, ASKED),
            "text beside tool_calls",
        ),
        ("m.name", "''", chat(ASKED | {"name": "Ama"}), "speakers' names"),
        ("tools", "''", chat(ASKED, tools=[{"name": "water"}]), "tools"),
    ],
)
def test_what_a_template_leaves_out_stops_the_run(prepare, jsonl, old, new, record, kind):
    whole, evaluation = "{{ tools }}" + ALL, {"prompts": jsonl([record])}
    assert prepare(template=whole, evaluation=evaluation).faults == ""
    faults = prepare(template=whole.replace(old, new, 1), evaluation=evaluation).faults
    assert f"leaves out the {kind} of prompt 1" in faults


RUNS_ON = "{% for m in messages %}{{ m.content }}{{ '\\n### End\\n' }}{% endfor %}"


@pytest.mark.parametrize(
    ("sections", "stops"),
    [
        ({}, False),
        ({"chat": {"stop_tokens": ["<|im_start|>"]}}, False),
        ({"target": {"genie": {"stop-sequence": ["Goodbye"]}}}, False),
        ({"chat": {"stop_tokens": ["#"]}}, True),
        ({"chat": {"stop_tokens": [1]}}, True),
        ({"target": {"genie": {"stop-sequence": ["### End"]}}}, True),
    ],
)
def test_something_must_stop_an_answer_where_the_template_ends_it(prepare, sections, stops):
    faults = prepare(template=RUNS_ON, **sections).faults
    assert faults == "" if stops else '{stop-sequence: ["### End"]}' in faults


def test_an_answer_is_marked_up_to_a_stop_sequence(prepare, jsonl):
    target, evaluation = {"genie": {"stop-sequence": ["### End"]}}, {"prompts": jsonl([RECORD])}
    texts = prepare(template=RUNS_ON, target=target, evaluation=evaluation).texts
    (answer,) = task.mark(texts, ["north\n### End\nAnd"], ["south\n### End\nnorth"], "exact")
    assert (answer["float_correct"], answer["quantized_correct"]) == (True, False)
