"""Task files as people have them, marked as a careful person would. All are model-written."""

import json

import pytest

from qexport.checkpoint.text_files import TextFiles
from qexport.config.schema import Config
from qexport.data.expected import Expected
from qexport.data.prepare import prepare_texts
from qexport.errors import InputError
from qexport.evaluate import task
from qexport.evaluate.matching import is_right, stated_number
from qexport.stages.load import open_chat_format
from tests.helpers import reference_tokenizer

TOOL = {"type": "function", "function": {"name": "tides", "parameters": {"type": "object"}}}


@pytest.fixture
def read(tmp_path, checkpoint):
    def texts_of(content, chat=None, calibration=None, **evaluation):
        file = tmp_path / ("task.csv" if isinstance(content, str) else "task.jsonl")
        file.write_text(
            content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        )
        config = Config(
            model={"id": "x"},
            chat=chat or {},
            calibration=calibration or {"tokens": 16},
            evaluation={"tokens": 0, "prompts": str(file)} | evaluation,
            target={"soc": "SM8750"},
        )
        chat_format = open_chat_format(TextFiles(checkpoint("qwen3")), 512, config.chat)
        texts = prepare_texts(config, chat_format, False, tmp_path)
        task.check_expected(config.evaluation, texts.prompts)
        return config, texts

    return texts_of


@pytest.fixture
def marks(read):
    """Which prompts are right if the model always says the same."""

    def marks_of(content, answer, **evaluation):
        config, texts = read(content, **evaluation)
        replies = [answer] * len(texts.prompts)
        answers = task.mark(texts, replies, replies, config.evaluation.match)
        return [
            int(marked["float_correct"]) for marked in sorted(answers, key=lambda a: a["number"])
        ]

    return marks_of


def expecting(*answers):
    return [
        {"prompt": f"Question {n}?", "expected": expected} for n, expected in enumerate(answers)
    ]


@pytest.mark.parametrize(
    ("match", "expected", "right", "wrong"),
    [
        ("exact", "New  York", [" new york\n", "**New York**.", '"New York"'], ["New York City"]),
        ("exact", "1000", ["1,000", "1000.0", "1 000", "one thousand"], ["1.000", "-1000", "100"]),
        ("exact", "007", ["007", "\uff10\uff10\uff17"], ["7"]),
        ("exact", "C++", ["c++."], ["C"]),
        ("contains", "STRASSE", ["In der Straße."], ["Strassenbahn"]),
        (
            "contains",
            "4",
            ["It is 4.", "4, I think", "four", "3-4", "4km"],
            ["14", "4.5", "-4", "4,000", "A4", "4:30", "1/4", "1.4.2"],
        ),
        (
            "contains",
            "1",
            ["One.", "It has one moon.", "The answer is one", "Only one of them.", "No, one."],
            [
                *("No one knows.", "No-one does.", "Which one?", "That is a tough one."),
                *("One cannot say.", "It is one of many.", "They help one another."),
                *("One moment, please.", "A one-way street", "One third", "One by one"),
            ],
        ),
        ("contains", "one", ["Just 1"], ["No one knows."]),
        ("contains", "no one", ["No one knows."], ["No, 1."]),
        ("contains", "Formula One", ["It is the Formula One."], ["Formula Two"]),
        ("contains", "2", ["Two of them"], ["two thirds", "two dozen", "two point five", "2,5 kg"]),
        (
            "contains",
            "102",
            [
                *("The rooms are 101,102,103", "101,102", "[102,404,500]", "98,99,102"),
                *("5,10,102,1000", "Rooms 101 102 103", "The answer is 101,102,103."),
            ],
            [
                "$101,102,103",
                "102,000",
                "1,102",
                "1,102,500",
                "It has 331,102,281 people",
                "102,500",
            ],
        ),
        ("contains", "101102103", ["It is 101,102,103."], ["101, 102, 103"]),
        ("contains", "2", ["Doors 1,2 and 3"], ["1,2 and 3,4"]),
        ("exact", "101, 102", ["101,102"], ["101102", "102,101"]),
        (
            "contains",
            "firmware 2.10",
            ["Install Firmware 2.10."],
            ["Install firmware 2.1", "firmware 2.100", "firmware 2.10.1"],
        ),
        ("exact", "python 3.1", ["Python 3.1"], ["Python 3.10"]),
        ("contains", "3.10", ["Use Python 3.10"], ["Use Python 3.1", "The version is 3.1", "§3.1"]),
        ("contains", "2.50", ["It costs $2.5", "She spends 2.5", "Total: 2.5", "2,5"], ["2.05"]),
        ("contains", "weighs 2.50 kg", ["It weighs 2.5 kg."], []),
        ("exact", "version 2.0", ["Version 2"], ["version 2.01"]),
        (
            "verbatim",
            "aB3xK9",
            ["The key is aB3xK9.", "`aB3xK9`", "_aB3xK9_", "鍵はaB3xK9です"],
            ["ab3xk9", "aB3xK9z", "XaB3xK9", "aB3xK9_2", "aB3 xK9", ""],
        ),
        ("verbatim", "007415", ["No. 007415."], ["7415", "0007415", "007415.5"]),
        ("verbatim", "2.10", ["Use 2.10, then"], ["2.1", "2.100", "2.10.3", "-2.10", "1.2.10"]),
        ("verbatim", "102", ["101,102,103"], ["1,102", "one hundred two"]),
        ("verbatim", "f(x) = [a]*", ["So f(x) = [a]* holds"], ["f(x)=[a]*", "f(x) = [a]"]),
        ("verbatim", "café", ["cafe\u0301"], ["cafe", "Café"]),
        ("exact", "007415", ["007415."], ["7415"]),
        ("number", "18.0", ["18"], []),
        (
            "number",
            "1",
            ["There is one left.", "Three were there, and one stayed."],
            ["Sorry, no one can know that.", "The answer is one of those.", "Three, a hard one!"],
        ),
        ("number", "2.5", ["two and a half", "Two point five"], ["two", "five"]),
        ("number", "2/3", ["two-thirds"], ["two"]),
        ("number", "1000", ["10,100,1000"], []),
        ("contains", "no", ["No, sorry"], ["nothing", "I know"]),
        ("contains", "can", ["You can."], ["You can't."]),
        ("contains", "東京", ["首都は東京です"], ["京都です"]),
        ("regex", r"^\d+ apples$", ["12 Apples "], ["12 apples?"]),
        (
            "number",
            "1234.5",
            ["$1,234.50", "So 1000 + 234.5 = 1234.5.", "1.234,5 €", r"\boxed{1234.5} in 2 days"],
            ["1234", "1234.5 or 7", ""],
        ),
        (
            "number",
            "18",
            [
                "The answer is 18, since 9 + 9.",
                "18, because 9 + 9",
                "Eighteen",
                "1. Add 9.\n2. Get 18",
            ],
            ["180", "-18", "18 - 2 = 16"],
        ),
        ("number", "-0.5", ["\u22121/2", "It is -.5", "-5e-1"], ["0.5"]),
        ("number", "1500000", ["1.5 million", "one million five hundred thousand"], ["1.5"]),
        (
            "json",
            '{"a": [1, "X"], "b": true}',
            ['{"b":true,\n"a":[1.0,"X"]}'],
            [
                '{"a": [1, "x"], "b": true}',
                '{"A": [1, "X"], "b": true}',
                '{"a": [1, "X"], "b": 1}',
                '{"a": [1, "X "], "b": true}',
            ],
        ),
    ],
)
def test_ways_to_match(match, expected, right, wrong):
    assert [
        answer for answer in right + wrong if is_right(answer, Expected([expected]), match)
    ] == right


def test_verbatim_takes_the_expected_answer_as_the_file_has_it(read, marks):
    table = "prompt,expected\nCode?,007\nCode?,7\nVersion?,2.10\nVersion?,2.1\nOpen?,True"
    assert marks(table, "007 and 2.10, yes, true", match="verbatim") == [1, 0, 1, 0, 0]
    with pytest.raises(InputError, match="does not keep its zeros"):
        read(expecting(2.10), match="verbatim")


@pytest.mark.parametrize("match", ["exact", "contains", "verbatim", "number"])
def test_thinking_is_not_marked(marks, match):
    records = expecting("18", "18", "12")
    assert marks(records, "<think>It may be 12, or not.</think>\n\n18", match=match) == [1, 1, 0]
    assert marks(records, "<think>It may be 12, or 18", match=match) == [0, 0, 0]


def test_answers_that_end_while_thinking_stop_the_run(read):
    config, texts = read(expecting("18", "12"))
    with pytest.raises(InputError, match="still thinking in 1 of 2"):
        task.check_float_answers(config, texts, [["18", "<think>So"]])


def test_whole_floats_and_several_answers(marks):
    assert marks(expecting(18.0, 18, 18.5, 180.0), "18") == [1, 1, 0, 0]
    several = expecting(["north pier", "one"], ["one", "north pier"], ["south pier"], "north pier")
    assert marks(several, "north pier") == [1, 1, 0, 1]
    assert marks(expecting(["a", "b"]), '"a"', match="json") == [0]
    assert marks(expecting(["a", "b"]), '["a","b"]', match="json") == [1]


@pytest.mark.parametrize(
    "header",
    ["input,expected", "prompt,label", "question,Expected Answer", "text,label", "query,ideal"],
)
def test_columns_of_a_table(marks, header):
    rows = ["My kettle broke.,returns", "Too small.,returns", "Charged twice.,billing"]
    assert marks("\n".join([header, *rows]), "returns") == [1, 1, 0]
    numbered = [f"id,{header}", *(f"{n},{row}" for n, row in enumerate(rows))]
    assert marks("\n".join(numbered), "returns") == [1, 1, 0]


def test_unknown_columns_are_named_and_then_settled(read, marks):
    table = "ticket,queue,agent\nMy kettle broke.,returns,Ama\nCharged twice.,billing,Kofi"
    with pytest.raises(InputError, match="prompt_column"):
        read(table)
    with pytest.raises(InputError, match=r"'agent', 'queue'\. Set evaluation\.expected_column"):
        read(table, prompt_column="ticket")
    assert marks(table, "billing", prompt_column="Ticket", expected_column="queue") == [0, 1]
    assert not read(table, prompt_column="ticket", expected_column="none")[1].prompts[0].expected
    with pytest.raises(InputError, match="in 'answer' or in 'label'"):
        read([{"question": "Why?", "answer": "because", "label": "easy"}])


PIERS = ["north", "south", "east"]
LAYOUTS = {
    "GSM8K": ({"question": "Sum?", "answer": "9 + 9 = <<9+9=18>>18\n#### 1,800"}, "1800", "18"),
    "MATH": (
        {"problem": "Half?", "solution": r"It is $\boxed{\frac{1}{2}}$.", "level": "1"},
        "0.5",
        "2",
    ),
    "SQuAD": (
        {
            "question": "Where?",
            "context": "At the pier.",
            "answers": {"text": ["pier", "the pier"], "answer_start": [7, 3]},
        },
        "the pier",
        "7",
    ),
    "TriviaQA": (
        {"question": "Where?", "answer": {"value": "Accra", "aliases": ["Akra"]}},
        "Akra",
        "Lagos",
    ),
    "BoolQ": ({"question": "is it open", "passage": "It is shut.", "answer": False}, "No.", "Yes"),
    "evals": ({"input": [{"role": "user", "content": "Sum?"}], "ideal": "18"}, "18", "1"),
    "MMLU": ({"question": "Where?", "subject": "piers", "choices": PIERS, "answer": 1}, "B", "A"),
    "ARC": (
        {
            "question": "Where?",
            "choices": {"text": PIERS, "label": ["1", "2", "3"]},
            "answerKey": "2",
        },
        "B. south",
        "C. east",
    ),
    "MMLU as a table": (
        {"question": "Where?", "A": "north", "B": "south", "answer": "B"},
        "The answer is (B).",
        "A pier",
    ),
    "HellaSwag": ({"ctx": "She sails to the", "endings": PIERS, "label": "2"}, "east", "south"),
    "WinoGrande": (
        {"sentence": "_ is near.", "option1": "north", "option2": "south", "answer": "1"},
        "A",
        "B",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_well_known_question_sets(read, marks, checkpoint, layout):
    record, right, wrong = LAYOUTS[layout]
    assert (marks([record], right), marks([record], wrong)) == ([1], [0])
    shown = reference_tokenizer(checkpoint("qwen3")).decode(read([record])[1].prompts[0].ids)
    given = [record[key] for key in ("context", "passage") if key in record]
    assert all(text in shown for text in given + ["B. south"] * ("south" in str(record)))


def test_an_answer_that_may_be_a_position_or_a_choice_is_refused(read):
    with pytest.raises(InputError, match="a position from 0 or the choice itself"):
        read([{"question": "Sum?", "choices": [2, 1, 3], "answer": 2}])


def test_a_prompt_that_is_in_the_template_is_wrapped_once(read):
    wrapped = "<|im_start|>user\nSum?<|im_end|>\n<|im_start|>assistant"
    records = [
        {"prompt": question, "expected": "18"} for question in ("Sum?", wrapped, f"{wrapped}\n")
    ]
    assert len({tuple(question.ids) for question in read(records)[1].prompts}) == 1
    with pytest.raises(InputError, match="system turns that it lacks"):
        read(records, chat={"system_prompt": "Answer briefly."})
    with pytest.raises(InputError, match="does not end as this model's prompts do"):
        read([{"prompt": "<s>[INST] Sum? [/INST]", "expected": "18"}])


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    asked = {"role": "user", "content": "When is high water?"}
    return {"messages": [asked, {"role": "assistant", "content": None, "tool_calls": [call]}]}


def test_tool_calls_are_counted_by_how_far_they_get(read, marks, tmp_path, checkpoint):
    (tmp_path / "tools.json").write_text(json.dumps([TOOL]))
    chat, records = {"tools": str(tmp_path / "tools.json")}, [calling("tides", pier="north")] * 5
    _, texts = read(records, chat=chat)
    assert "tides" in reference_tokenizer(checkpoint("qwen3")).decode(texts.prompts[0].ids)
    replies = [
        '{"arguments": {"pier": "north"}, "name": "tides"}',
        '{"name": "tides", "arguments": {"pier": "NORTH"}}',
        '{"name": "ferries", "arguments": {"pier": "north"}}',
        '{"name": "tides", "arguments": {"pier": "north"',
        "At nine.",
    ]
    score = task.score(task.mark(texts, replies[:1] * 5, replies, "exact"))
    assert vars(score.quantized_calls) == {
        "total": 5,
        "valid": 3,
        "right_names": 2,
        "right_arguments": 1,
    }
    assert (score.float_calls.right_arguments, score.quantized_correct, score.lost) == (5, 1, 4)

    mixed = [records[0], {"prompt": "When does the ferry go?", "expected": "At nine."}]
    assert marks(mixed, "At nine.") == marks(mixed, "Soon.", match="tool_call") == [0, 1]
    assert marks(mixed, replies[0], match="tool_call") == [1, 0]


def test_a_long_system_prompt_leaves_room_for_the_users_text(read, tmp_path, checkpoint):
    chats = [{"prompt": f"zebra {n} " * 5, "completion": f"zebra {n} " * 5} for n in range(200)]
    (file := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    data = {"data": str(file), "tokens": 1024, "sequence_length": 128}
    system = {"system_prompt": "Always mind the tides. " * 90}
    _, texts = read(expecting("a"), chat=system, calibration=data, **data)
    tokenizer = reference_tokenizer(checkpoint("qwen3"))
    phrase = len(tokenizer.encode(" Always mind the tides."))
    for windows in (texts.evaluation, json.loads((tmp_path / "calibration.json").read_text())):
        text = "".join(tokenizer.batch_decode(windows))
        assert 0 < text.count("tides") * phrase < 0.4 * 1024
        assert text.count("zebra") > 50


@pytest.mark.parametrize(
    ("answer", "is_b"),
    [
        *((answer, 1) for answer in ["The answer is B because it is", "I think B.", "answer: b"]),
        *(
            (answer, 1)
            for answer in ["<answer>B</answer>", "south", r"\boxed{\text{B}}", "**B**) south"]
        ),
        *((answer, 1) for answer in ["The answer is [B]", "A is wrong. B is correct."]),
        *((answer, 0) for answer in ["Answer: B or C", "Not south", "A pier", "C. Not B", ""]),
    ],
)
def test_the_choice_that_an_answer_names(marks, answer, is_b):
    assert marks([LAYOUTS["MMLU"][0]], answer) == [is_b]


@pytest.mark.parametrize(
    ("answer", "value"),
    [
        ("#### Step 1: add\n9 + 9\n#### Step 2\nShe makes 18.", "18"),
        ("**1.** Add 9 and 9.\n**2.** We get 18", "18"),
        ("Answer: Janet has 16 eggs, so she makes $18.", "18"),
        ("Answer: 9 + 9 = 18", "18"),
        ("16, minus 7 is 9, times 2 is 18", "18"),
        ("It is **12** cm^2, not 13", "12"),
        ("The area is 12 cm^2", "12"),
        ("2 1/2 cups", "5/2"),
        ("negative five", "-5"),
        ("5k", "5000"),
        ("1,00,000", "100000"),
        ("0,125", "1/8"),
    ],
)
def test_the_number_that_an_answer_states(answer, value):
    assert str(stated_number(answer)) == value


def test_a_list_that_is_one_answer(read, marks):
    assert marks(expecting("[1, 2, 3]", "[]"), "3") == [0, 0]
    assert marks(expecting("[1, 2, 3]"), "[1, 2, 3]") == [1]
    assert marks("prompt,expected\nWhere?,['north pier' 'the pier']", "the pier") == [1]
    with pytest.raises(InputError, match="one answer or several"):
        read(expecting([1, 2, 3]))


@pytest.mark.parametrize(
    "expected",
    [
        {"name": "f", "args": {"a": 1}},
        '<call>{"name": "f", "arguments": {"a": 1}}</call>',
        "[f(a=1)]",
    ],
)
def test_other_spellings_of_an_expected_call(marks, expected):
    replies = ['{"name": "f", "arguments": {"a": 1}}', '{"name": "f", "arguments": {}}', "Sorry."]
    assert [marks(expecting(expected), reply, match="tool_call") for reply in replies] == [
        [1],
        [0],
        [0],
    ]


def test_columns_that_only_look_like_choices_or_labels(read, marks):
    assert marks("question,a,b,answer\nWhat is 2+3?,2,3,5", "5") == [1]
    assert marks([{"goal": "Sail?", "sol1": "oars", "sol2": "wind", "label": 1}], "wind") == [1]
    with pytest.raises(InputError, match="also have 'category'"):
        read("text,category\nMy card is lost.,lost_card")


def test_a_tool_call_counts_among_the_assistants_tokens(read, tmp_path, checkpoint):
    (file := tmp_path / "chats.jsonl").write_text(json.dumps(calling("tides", pier="north")))
    _, texts = read(expecting("a"), data=str(file), tokens=256)
    (ids,), (positions,) = texts.evaluation, texts.assistant
    decoded = reference_tokenizer(checkpoint("qwen3")).decode([ids[at] for at in positions])
    assert decoded == '{"name": "tides", "arguments": {"pier": "north"}}<|im_end|>'


@pytest.mark.parametrize(("field", "right"), [("answers", [1]), ("status", [0]), ("class", [0])])
def test_only_a_plural_field_spells_several_answers(marks, field, right):
    record = {"question": "Which?", field: '["north", "south"]'}
    assert marks([record], "north", expected_column=field) == right
