import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytune_ft.envs.settings import EnvSpec
from raytune_ft.recipes.rover.actions import RANGES, Action, parse_action, write_action
from raytune_ft.rewards.base import Group
from raytune_ft.rewards.env_return import ActionFormat


def answer(thrust="1", steering="0", brake="0", vertical="0"):
    fields = f'"thrust": {thrust}, "steering": {steering}, "brake": {brake}, "vertical_thruster": {vertical}'
    return f"<action>{{{fields}}}</action>"


def test_the_first_tag_counts():
    assert parse_action(f"Go. {answer('0.5', '-0.25')} {answer('1')}") == Action(0.5, -0.25, 0, 0.0)
    assert parse_action(f"<action>no</action>{answer()}") is None


def test_values_just_outside_their_range_are_clipped():
    assert parse_action(answer("1.5", "-1.5", "0.7", "0.6")) == Action(1.0, -1.0, 1, 0.2)


@pytest.mark.parametrize("field", ["thrust", "steering", "brake", "vertical"])
@pytest.mark.parametrize("value", ["NaN", "Infinity", "1e999", "9" * 5000, "1.51", "-2", '"1"', "true", "null", "[1]"])
def test_anything_but_a_finite_number_near_its_range_is_invalid(field, value):
    assert parse_action(answer(**{field: value})) is None


@pytest.mark.parametrize("inside", ["", "[]", '{"thrust": 1}', "[" * 100_000], ids=len)
def test_anything_but_the_four_fields_is_invalid(inside):
    assert parse_action(f"<action>{inside}</action>") is None
    assert parse_action(answer().removesuffix("</action>")) is None


def test_actions_are_written_briefly():
    assert write_action(Action(1.0, -0.04)) == answer("1", "0.0")
    assert parse_action(write_action(Action(0.44, -0.26, 1))) == Action(0.4, -0.3, 1)


@given(st.text() | st.builds(answer, *[st.floats(-2, 2) | st.floats() | st.integers() | st.text()] * 4))
def test_any_text_is_an_action_in_range_or_none(text):
    if action := parse_action(text):
        assert all(low <= value <= high for value, (low, high) in zip(action, RANGES.values(), strict=True))


@pytest.mark.parametrize(
    ("answer", "steering"),
    [
        ("left", 0.5),
        (" Right.\n", -0.5),
        ("straight", 0),
        ("left or right", None),
        ("", None),
        (write_action(Action()), None),
    ],
)
def test_with_answers_in_words_only_one_of_the_three_is_an_action(answer, steering):
    env = EnvSpec(use="rover", answers="words")
    assert env.checked.parse(answer) == (steering if steering is None else Action(1.0, steering))
    assert ActionFormat().score(Group({}, [answer], env=env)) == [float(steering is not None)]


def test_a_word_is_no_action_by_default():
    assert ActionFormat().score(Group({}, ["left"], env=EnvSpec(use="rover"))) == [0]
