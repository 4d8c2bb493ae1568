from concurrent.futures import ThreadPoolExecutor

import pytest

from raytune_ft.core.errors import RunError
from raytune_ft.rewards import maths
from tests.rewards.helpers import scores


def box(latex):
    return rf"So we get $\boxed{{{latex}}}$."


MATHEMATICS = [
    (
        "7",
        [box("7.0"), box(r"\sqrt{49}"), box("x = 7"), box(r"7 \text{ apples}"), box(r"7^\circ"), box(r"\frac{14}{2}")],
        [box(r"\sqrt{7}"), box("7x"), box("7m"), box("2^7"), box("7!"), box("6, 7"), box(r"x=6 \text{ or } x=7")],
    ),
    (
        "7",
        ["It is 7 m long.", "It's 7km.", "She has (7).", "**7**", "A 7-year wait", "答案是7。", "- 7", "Total: $7!"],
        [r"It is 7\pi", "It is 7π.", "It is √7", "It is sqrt(7)", "7 pi", "x^7", "7²", "It is 7 million.", "1/7"],
    ),
    (
        7,
        [r"<answer>\boxed{7}</answer>", "<answer>7 apples</answer>", "<answer>\n7\n</answer>", box(r"\text{7}")],
        [box(r"7 \text{ million}"), box(r"\frac{1}{7}"), box("7i"), "3 + 4", box("x < 7"), "<answer>x<7</answer>"],
    ),
    ("12", ["#### 12 ####", "3*4=<<3*4=12>>12"], [box("1 2"), "11 or 12", "3,12", box(r"12\mathrm{i}"), box("12_8")]),
    ("31_8", [box("31_{8}")], [box("31"), box("31_7")]),
    ("xyz+1", [box("1+xyz")], [box("xyz")]),
    ("3.25", [box(r"3\frac{1}{4}"), "It is 3 1/4 cups.", "3¼", box(r"\dfrac{13}{4}")], [box(r"\frac{3}{4}"), "31/4"]),
    (
        r"\frac{\sqrt{3}}{2}",
        [box(r"\frac{\sqrt{3}}{2}"), box(r"\sqrt{3}/2"), box("0.8660254"), r"The height is $\frac{\sqrt3}{2}$ cm."],
        [box(r"\frac{3}{2}"), box("0.87"), "2"],
    ),
    (r"6\pi", ["The area is 6π.", r"The answer is $6 \pi$.", box(r"\pi \cdot 6")], ["6", box(r"\pi")]),
    (r"12.5\%", [box(r"12.5\%"), "12.5 percent", "12.5", "0.125"], ["125%", "1.25"]),
    (
        "1234500",
        [box(r"1,\!234,\!500"), box("1{,}234{,}500"), "1 234 500", "1.2345 million", box(r"1.2345\times10^6")],
        ["500"],
    ),
    (2e-7, ["0.0000002", "2e-7", box(r"2 \times 10^{-7}")], ["0", "3e-7", box(r"2.5 \times 10^{-7}")]),
    ("x^2 + 2x + 1", [box("(x+1)^2"), "It expands to x² + 2x + 1.", "1+2x+x**2"], [box("x^2+1"), "1"]),
    ("2m", [box(r"m \cdot 2")], [box("2"), box("2d")]),
    ("a+b", ["b + a", "The answer is a + b."], ["a - b"]),
    ("(1, 2)", [box(r"\left( 1, 2 \right)"), "The point is (1,2)."], [box("(2, 1)"), "2"]),
    ("-1, 4", [box("4, -1"), r"\boxed{-1} and \boxed{4}"], [box("4"), box("-1, 4, 5")]),
    (r"[0, \infty)", [box("[0,∞)")], [box(r"(0, \infty)")]),
    ("y = 2x + 1", [box("y = 1 + 2x")], [box("y = 2x")]),
    (r"5 \text{ cm}", [box("5"), box(r"5\text{ cm}")], [box(r"5\text{ km}")]),
    (r"Halve it: $\boxed{\frac{\sqrt{5}}{2}}$.", [box(r"\frac{1}{2}\sqrt{5}")], [box("2")]),
    (
        r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}",
        [box(r"\begin{pmatrix}1\\ \frac{4}{2}\end{pmatrix}")],
        [box(r"\begin{pmatrix} 2 \\ 1 \end{pmatrix}")],
    ),
]
WORDS = [
    ("listen", ["Listen!", box(r"\text{listen}"), "<answer>“listen”</answer>"], ["silent", box("silent")]),
    ("Zürich", ["Zu\u0308rich.", "ZÜRICH"], ["Zug"]),
    ("the well-known Mr. O'Neil", ["Well known Mr O’Neil"], ["O'Neil"]),
    ("St. Louis", ["The answer is St. Louis. It lies in Missouri.", "st louis"], ["The answer is St. Paul."]),
    ("東京", ["東京。"], ["京都"]),
    ("C#", ["c#", "#### C#"], ["C", "C++"]),
    ("C", [box(r"\text{(C)}")], ["C++", "C#"]),
    ("A-", ["a-"], ["A", "A+"]),
    ("2024-03-05", ["The answer is 2024-03-05."], ["2024-05-03", "2016"]),
    ("2:3", ["2 : 3"], ["3:2"]),
    ("H2O", ["h2o"], ["O2H"]),
    ("1.2.10", ["1.2.10"], ["1.21.0"]),
    ("Apollo 11", ["apollo 11."], ["Gemini 11", "11"]),
    (r"\text{even}", ["Even."], ["odd"]),
    ("?", ["?"], ["", "!"]),
]


@pytest.mark.parametrize(("expected", "right", "wrong"), MATHEMATICS + WORDS)
def test_only_the_same_conclusion_is_right(expected, right, wrong):
    judged = scores("exact_answer", right + wrong, {"answer": expected})
    assert dict(zip(right + wrong, judged, strict=True)) == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


def test_the_questions_own_sum_is_no_answer():
    answers = [box("3 + 12"), box("12+3"), box("15"), box("12 + 3 = 15")]
    assert scores("exact_answer", answers, {"prompt": "What is 12 + 3?", "answer": 15}) == [0, 0, 1, 1]
    assert scores("exact_answer", ["12/3", "4"], {"prompt": "What is 12/3?", "answer": 4}) == [0, 1]
    assert scores("exact_answer", ["3/12", "1/4"], {"prompt": "What part of 12 is 3?", "answer": 0.25}) == [1, 1]


def test_a_tolerance_holds_for_formulas_too():
    assert scores("exact_answer", ["1.41", "1.4"], {"answer": r"\sqrt{2}"}, tolerance=0.01) == [1, 0]


def test_a_tower_of_powers_is_given_up_on_off_the_main_thread():
    answers = [box("9^{9^{9^{9}}}"), box(r"\sqrt{4}")]
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(scores, "exact_answer", answers, {"answer": 2}, seconds=0.5).result(120) == [0, 1]


def test_a_lost_process_is_an_error_and_not_a_zero():
    assert scores("exact_answer", [box(r"\sqrt{81}")], {"answer": 9}) == [1]
    maths._worker._process.kill()
    with pytest.raises(RunError, match="math-verify's process ended"):
        scores("exact_answer", [box(r"\sqrt{100}")], {"answer": 10})
