"""Scoring with reasoning-gym's own scorers, against the library itself."""

import pytest

from tests.support.matrices import more
from verl_like.data.reasoning_gym import Entry
from verl_like.rewards import compute_score
from verl_like.rewards.answers.formula_screen import is_plain_formula

reasoning_gym = pytest.importorskip("reasoning_gym")


def make_entry(task, **changes):
    item = reasoning_gym.create_dataset(task, seed=1)[0]
    return Entry(item | changes, name=task, task=task, settings={})


def score(entry, response):
    return compute_score(f"reasoning_gym/{entry['task']}", response, entry["answer"], {"entry": entry})


@pytest.mark.parametrize(
    "task, oracle, response, expected",
    [
        ("chain_sum", "12", "<answer>3</answer> No: <answer>\n12\n</answer> 5", 1),
        ("chain_sum", "12", "12 <answer>3</answer>", 0),
        ("chain_sum", "12", "5 + 7 = 12.", 1),
        ("chain_sum", "12", "<think>It is 12", 0),
        ("chain_sum", "12", "It is 11 or 12", 0),
        ("chain_sum", "12", "", 0),
        ("base_conversion", "9", "9a", 0),
        ("syllogism", "No", "Not all of them are, so: No.", 1),
        ("syllogism", "No", "Yes or No", 0),
        ("rotate_matrix", "1 2\n3 4", "Rotated:\n```\n1 2\n3 4\n```", 1),
        ("word_sequence_reversal", "b, a", "Reversed, it is\nb, a", 1),
        ("prime_factorization", "2", "<answer>two</answer>", 0),  # Its scorer raises.
    ],
)
def test_the_answer_is_the_last_in_tags_or_else_the_final_one(task, oracle, response, expected):
    result = score(make_entry(task, answer=oracle), response)
    assert (result["score"], result["acc"], result["tagged"]) == (expected, expected, "<answer>" in response)


def test_partial_credit_is_no_accuracy():
    result = score(make_entry("spell_backward", answer="dcba"), "<answer>dcbx</answer>")
    assert (result["score"], result["acc"]) == (0.75, 0)


@pytest.mark.parametrize(
    "task, changes, answer",
    [
        ("gcd", {"answer": "7"}, "1 2 3 4 5 6 7 8 9"),
        ("chain_sum", {"answer": "7"}, "6,7,8"),
        ("syllogism", {"answer": "No"}, "YesNo"),
        ("game_of_life_halting", {}, "maybe"),
        ("complex_arithmetic", {}, "nan"),
        ("number_sorting", {"answer": "['1', '2']"}, "[NaN, NaN]"),
        ("puzzle24", {}, "4*6*1*1"),
        ("simple_integration", {"metadata": {"variable": "x", "integrand": "2*x"}}, "integrate(2*x, x)"),
    ],
)
def test_credit_that_the_library_gives_to_no_real_answer_is_withheld(task, changes, answer):
    entry = make_entry(task, **changes)
    dataset = reasoning_gym.create_dataset(task)
    assert dataset.score_answer(answer, entry) > 0.05
    assert score(entry, f"<answer>{answer}</answer>")["score"] == dataset.score_answer(None, entry)


@pytest.mark.parametrize(
    "task",
    [
        *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion", "countdown", "puzzle24"),
        *("simple_integration", more("intermediate_integration"), "polynomial_multiplication"),
    ],
)
def test_an_answer_that_the_library_would_execute_is_not_executed(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    entry, marker, code = make_entry(task), tmp_path / "marker", "open('marker','w').close()"
    for response in (f"<answer>{code}</answer>", code, f"Answer: $\N{NO-BREAK SPACE}{code}"):
        assert score(entry, response)["score"] <= 0.01 and not marker.exists()
    assert score(entry, f"<answer>{entry['answer']}</answer>")["acc"] == 1
    reasoning_gym.create_dataset(task).score_answer(code, entry)
    assert marker.exists()


def test_screened_tasks_accept_other_spellings():
    entry = make_entry("simple_integration", metadata={"variable": "x", "integrand": "2*x + cos(x)"})
    assert score(entry, "<answer>sin(x) + x**2 + C</answer>")["acc"] == 1
    entry = make_entry("puzzle24")
    assert score(entry, f"<answer>({entry['answer']})</answer>")["acc"] == 1
    assert score(make_entry("spiral_matrix", answer="1 2"), "<answer>[1, 2]</answer>")["score"] == 0.1


@pytest.mark.parametrize("text", ["9**9**9**9", "exp(exp(exp(99)))", "1e999", "x.n", "S(1)", "sin", "24 # 1", "'a'"])
def test_code_and_enormous_values_are_no_formulas(text):
    assert not is_plain_formula(text)


def test_a_scorer_that_is_not_known_to_be_safe_is_refused(monkeypatch):
    from verl_like.rewards import reasoning_gym as adapter

    monkeypatch.delitem(adapter._SCREENS, "spiral_matrix")
    adapter._load_scorer.cache_clear()
    with pytest.raises(ValueError, match="spiral_matrix may execute"):
        score(make_entry("spiral_matrix"), "1")


def test_an_entry_from_a_data_file_is_refused():
    with pytest.raises(ValueError, match="reasoning_gym:TASK"):
        compute_score("reasoning_gym/gcd", "1", "1", {"entry": dict(make_entry("gcd"))})
