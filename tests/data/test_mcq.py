import pytest

from raytune_ft.core.errors import InputError
from raytune_ft.data.mcq import McqEncoder
from raytune_ft.data.rendering_settings import Rendering
from tests.data.tokenizers_for_tests import BRIEF, letters, real_template, shown

OPTIONS = ["red", "green", "blue"]
ROW = {"question": "Sky?", "options": OPTIONS, "answer": 2, "teacher_probs": [0.1, 0.2, 0.7], "shuffleable": True}
TEMPLATE = "{question}\n{options}\nA:"
PROMPT = "Sky?\n1. red\n2. green\n3. blue\nA:"


@pytest.mark.parametrize(
    "row",
    [
        {"options": OPTIONS, "answer": 3},
        {"options": OPTIONS, "answer": "3.0"},
        {"options": OPTIONS, "answer": "Blue"},
        {"choices": OPTIONS, "answer": "(c)"},
        {"options": '["red", "green", "blue"]', "answer": "C"},
        {"options": ["A)red", "B) green", "(C) blue"], "correct": "C"},
        {"options": {"A": "red", "B": "green", "C": "blue"}, "answer": "C"},
        {"choices": {"text": OPTIONS, "label": ["1", "2", "3"]}, "answerKey": "3"},
        {"C": "blue", "B": "green", "A": "red", "D": "", "Answer": "C"},
        {"option_1": "red", "option_2": "green", "option_3": "blue", "label": "C"},
    ],
)
def test_the_usual_shapes_give_the_same_question(prepared, row):
    assert prepared("mcq", [{"question": "Sky?"} | row]).train[0] == ROW | {"teacher_probs": None}


@pytest.fixture
def answers(prepared):
    def answers(written, options=OPTIONS, **source):
        rows = [{"question": "Q", "options": options, "answer": answer} for answer in written]
        return list(prepared("mcq", rows, source=source).train["answer"])

    return answers


def test_numbers_count_as_the_whole_source_shows(answers):
    assert answers([1, 3]) == [0, 2]
    assert answers([1, 0]) == [1, 0]
    assert answers([1, 2], answers_from=0) == answers([2, 3], answers_from=1) == [1, 2]
    assert answers([2, 8], options=[8, 4, 2]) == [2, 0]
    assert answers(["A", "AB"], options=["B", "AB", "A"]) == [2, 1]


@pytest.mark.parametrize(
    ("written", "options", "message"),
    [
        ([1, 2], OPTIONS, "line 1: .* count from 0 or from 1.*answers_from"),
        ([0, 3], OPTIONS, "neither.*line 2 has the answer 3.*line 1 has the answer 0"),
        ([3, 1], [3, 2, 1], "number or its text"),
        ([3, 7], OPTIONS, "line 2: the answer is 7, but the options count from 1 to 3"),
        (["D"], OPTIONS, "line 1: the answer 'D'"),
        (["A"], list("abcdefghijk"), "2 to 10 options"),
    ],
)
def test_doubtful_answers_are_not_guessed(answers, written, options, message):
    with pytest.raises(InputError, match=message):
        answers(written, options)


def test_options_that_refer_to_others_are_not_shuffled(prepared):
    fixed = [
        "All of the above",
        "none of these",
        "Both A and B",
        "A and C",
        "a, b, and c",
        "Neither",
        "Options 1 and 2",
        "1 and 2",
        "2 y 3",
        "The first two",
        "Die ersten beiden",
        "B et C",
        "A和B",
        "AC",
        "Nur B",
    ]
    free = ["Vitamin A and iron", "Both parents work", "A cat or a dog", "above sea level", "None", "5 A", "44 B.C."]
    rows = [{"question": "Q", "options": ["x", "y", "z", last], "answer": "A"} for last in fixed + free]
    train = prepared("mcq", rows).train
    assert list(train["shuffleable"]) == [False] * len(fixed) + [True] * len(free)
    encode = McqEncoder(letters(), Rendering())
    assert all(encode(train[0], epoch) == encode(train[0], None) for epoch in range(5))


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"A": "oak", "B": "elm", "C": "A und B"}, ["A) oak", "B) elm", "C) A und B"]),
        ({"options": ["oak", "elm", "A和B"]}, ["A) oak", "B) elm", "C) A和B"]),
        ({"options": ["a. oak", "b. elm", "c. a e b"]}, ["a. oak", "b. elm", "c. a e b"]),
        ({"options": ["1. oak", "2. elm", "3. 1 and 2"]}, ["oak", "elm", "1 and 2"]),
        ({"options": {"А": "дуб", "Б": "вяз", "C": "А и Б"}}, ["А) дуб", "Б) вяз", "C) А и Б"]),
        ({"options": {"甲": "oak", "乙": "elm", "C": "甲和乙"}}, ["甲) oak", "乙) elm", "C) 甲和乙"]),
        ({"options": ["дуб", "вяз", "А и Б"]}, ["А) дуб", "Б) вяз", "В) А и Б"]),
        ({"option_0": "oak", "option_1": "elm", "option_2": "0 and 1"}, ["0) oak", "1) elm", "2) 0 and 1"]),
        ({"options": ["Type A", "Type C", "A and B"]}, ["A) Type A", "B) Type C", "C) A and B"]),
        ({"options": ["A", "B", "AB"]}, ["A", "B", "AB"]),
        ({"options": ["Vitamin B", "Vitamin C", "Vitamin A"]}, ["Vitamin B", "Vitamin C", "Vitamin A"]),
    ],
)
def test_a_cited_label_is_shown(prepared, row, options):
    assert prepared("mcq", [{"question": "Trees?", "answer": "C"} | row]).train[0]["options"] == options


def test_a_number_picks_the_option_that_is_written_like_it(prepared):
    rows = [
        '{"question": "Q", "options": ["2.7", "2.70"], "answer": 2.70}',
        '{"question": "R", "options": [2.70, 2.7], "answer": 2.7}',
        '{"question": "S", "options": "[4.5, 0.5]", "answer": 0.50}',
    ]
    train = prepared("mcq", "\n".join(rows)).train
    assert list(train["answer"]) == [1, 1, 1]
    assert train[1]["options"] == ["2.70", "2.7"]


def test_a_teacher_belongs_to_its_row_whatever_the_others_have(prepared):
    rows = [
        {"question": "Q", "options": ["a", "b"], "answer": "A", "teacher_probs": [0.375, 0.125]},
        {"question": "Q", "options": OPTIONS, "answer": "A"},
        {"question": "Q", "options": OPTIONS, "answer": "B", "teacher_probs": [0.25, 0.5, 0.25]},
    ]
    assert list(prepared("mcq", rows).train["teacher_probs"]) == [[0.75, 0.25], None, [0.25, 0.5, 0.25]]
    for probs in ([0.5, 0.5], [-1.0, -2.0, -3.0], [0, 0, 0], [50, 30, 20]):
        with pytest.raises(InputError, match=r"line 1: .*teacher_probs"):
            prepared("mcq", [rows[1] | {"teacher_probs": probs}])


def test_answer_and_teacher_follow_the_shuffle_which_follows_seed_and_epoch():
    def orders(seed):
        encode, found = McqEncoder(letters(), Rendering(template=TEMPLATE, seed=seed)), []
        for epoch in range(30):
            encoded = encode(ROW, epoch)
            options = [line[3:] for line in letters().decode(encoded["input_ids"]).splitlines()[1:4]]
            assert options[encoded["answer"]] == "blue"
            assert dict(zip(options, encoded["teacher_probs"], strict=True)) == {"red": 0.1, "green": 0.2, "blue": 0.7}
            found.append(tuple(options))
        return found

    assert orders(1) == orders(1) != orders(2)
    assert len(set(orders(1))) == 6


@pytest.mark.parametrize(
    ("tokenizer", "prompt", "digits"),
    [
        (letters(), PROMPT + " ", ["1", "2", "3"]),
        (letters(merges=tuple((" ", digit) for digit in "0123456789")), PROMPT, [" 1", " 2", " 3"]),
        (letters(merges=((" ", "1"),)), PROMPT + " ", ["1", "2", "3"]),
        (letters(metaspace=True), PROMPT + " ", ["1", "2", "3"]),
        (letters(BRIEF), f"<u>{PROMPT}</s>\n<a>", ["1", "2", "3"]),
        (
            letters(real_template("qwen3")),
            f"<|im_start|>user\n{PROMPT}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
            ["1", "2", "3"],
        ),
    ],
    ids=["space apart", "space joined", "space joined to some", "sentencepiece", "chat", "thinking off"],
)
def test_the_token_after_the_prompt_is_the_digit(prepared, tokenizer, prompt, digits):
    encoded = McqEncoder(tokenizer, Rendering(template=TEMPLATE))(ROW, None)
    assert tokenizer.decode(encoded["input_ids"]) == prompt
    assert tokenizer.convert_ids_to_tokens(encoded["option_ids"]) == digits
    [sample] = prepared("mcq", [ROW | {"answer": "C"}], tokenizer, template=TEMPLATE).report.samples
    assert sample.spans == [(prompt, False), (digits[2], True)]


def test_braces_in_a_question_stay_text():
    encoded = McqEncoder(letters(), Rendering(template=TEMPLATE))(ROW | {"question": "{options} {x}"})
    assert letters().decode(encoded["input_ids"]).startswith("{options} {x}\n1. red")


def test_a_long_question_loses_its_start_and_is_counted(prepared):
    result = prepared("mcq", [ROW | {"answer": "C"}], template=TEMPLATE, max_length=8, overlong="cut")
    assert result.report.truncated == {"prompt lost its start": 1}
    encoded = McqEncoder(letters(), Rendering(template=TEMPLATE, max_length=8, overlong="cut"))(result.train[0])
    assert letters().decode(encoded["input_ids"]) == "blue\nA: "


def test_a_trace_follows_the_same_prompt_in_thinking_mode(prepared):
    tokenizer = letters(real_template("qwen3_5_nothink"))  # thinks only when told to
    row = {"question": "Sky?", "options": OPTIONS, "completion": "<think>\nLook up\n</think>\n\n3"}
    assert shown(prepared("sft", [row], tokenizer, template=TEMPLATE).train, tokenizer) == [
        f"<|im_start|>user\n{PROMPT}<|im_end|>\n<|im_start|>assistant\n<think>\n«Look up\n</think>\n\n3<|im_end|>»"
    ]
