"""Where each built-in scorer finds a response's answer, and how it reads a ground truth."""

from decimal import Decimal

import numpy as np
import pytest

from tests.support.runs import WORDS, row, write_lines
from verl_like import UserError, load_config
from verl_like.preflight.check import check
from verl_like.rewards import compute_score

WORKED = "She sold 48/2 = <<48/2=24>>24 clips in May, so 48+24 = <<48+24=72>>72.\n#### 72"
NUMINA = ("aops_forum", "synthetic_math", "amc_aime", "synthetic_amc", "cn_k12", "olympiads")
SEARCH_R1 = ("nq", "triviaqa", "popqa", "hotpotqa", "2wikimultihopqa", "musique", "bamboogle")


def score(source, response, truth):
    result = compute_score(source, response, truth)
    return result["score"] if isinstance(result, dict) else result


def list_right(source, responses, truth):
    return [response for response in responses if score(source, response, truth) == 1]


@pytest.mark.parametrize("truth", ["72", 72, WORKED, r"We get $\boxed{72}$ from 3 cases.", "So.\nThe answer is: 72"])
def test_final_answer_takes_one_number_in_any_usual_form(truth):
    right = [
        "so she has 72 clips.",
        "The area is 72 cm^2",
        "#### 72\nThat took 5 steps",
        "#### Step 1\nAdd 48 and 24\n#### 2. Sum\nWe get 72",
        "Answer: 5\nNo, wait.\nAnswer: It is 72",
        "The answer is 72 clips in 2 months.",
        "Answer: 72 (48 + 24)",
        "### Final Answer\n\nShe sold **72** clips in 2 months.",
        "\\boxed{72}\nSo the answer is right in all 3 cases.",
        "<answer>\n$72.00\n</answer> 5",
        "<think>\\boxed{71}</think>It's 72",
        "72<|reserved_special_token_5|>",
    ]
    wrong = [
        "",
        "72 is too many, so 70",
        "70, 71, 72",
        "It is either 71 or 72 clips",
        "Answer: 72 or 73",
        r"\boxed{72}, \boxed{73}",
        r"\boxed{71} and \boxed{72}",
        r"\boxed{5}, and not 72",
        r"so it is \sqrt{72}",
        "<think>72</think>I do not know",
        r"<think>\boxed{72}",
    ]
    assert list_right("final_answer", right + wrong, truth) == right


@pytest.mark.parametrize(
    ("truth", "right", "wrong"),
    [
        ("B", ["b", "(B)", "B. Paris", "The answer is B.", "Answer: **B) Paris**"], ["A", "A B C", "Answer: B or C"]),
        ("Paris", ["paris.", "The capital is **Paris**.", "Answer: Paris"], ["Paris or Rome", "Pairs"]),
        ("St. Louis", ["The answer is St. Louis. It is on a river."], ["St"]),
        ("1+x^2", ["The answer is $x^2+1$ for all inputs.", "<answer>x^2 + 1</answer>"], ["Answer: 2"]),
        (r"So $x=\boxed{1}$ or $x$ is $\boxed{-2, 1}$.", [r"\boxed{1} and \boxed{-2}"], [r"\boxed{1}"]),
        (["the Moon", "Luna"], ["Answer: moon", "Luna"], ["the Moon, Luna"]),
        (True, ["Yes", "Answer: true"], ["No", "1"]),
    ],
)
def test_final_answer_takes_letters_words_and_formulas(truth, right, wrong):
    assert list_right("final_answer", right + wrong, truth) == right


@pytest.mark.parametrize("source", ["final_answer", "math_dapo"])
def test_decoration_is_no_part_of_an_answer_and_a_qualifier_is(source):
    right = [
        "\u2705 **Final Answer: 72** \u2705",
        "Answer:\n```text\n72\n```",
        "Answer:\n> 72",
        r"\[ \text{Answer: } 72 \]",
        r"\textbf{Answer: 72}",
        r"\boxed{\text{Answer: } 72}",
        r"\boxed{72}, and it is in \boxed{} as asked.",
    ]
    wrong = ["> 72", "less than 72", "72, or maybe 73", "negative 72", "The sum is 1 + 72", "The ratio is 3:72"]
    assert list_right(source, right + [f"Answer: {text}" for text in wrong], "72") == right


@pytest.mark.parametrize(
    ("source", "truth", "right", "wrong"),
    [
        ("final_answer", "72", '{"answer": 72, "confidence": 0.9}', '{"answer": 9, "confidence": 72}'),
        ("final_answer", "C", '"answer": "C"', '"answer": "B"'),
        ("final_answer", '{"answer": "C", "n": 1}', '{"answer":"C","n":1}', '{"answer": "C", "n": 2}'),
        ("final_answer", True, "Answer: Yes, it is.", "Answer: Yes, or maybe no"),
        ("final_answer", [{"role": "user", "content": "3"}, {"role": "assistant", "content": WORKED}], "72", "3"),
        ("math", "['5']", "Answer: 5", "Answer: 6"),
        ("gsm8k", "72", "#### 72\n#### 1. Check\nIt holds.", "#### 5\n#### 72. Check\nIt holds."),
        ("gsm8k", "72", r"#### \boxed{72}", r"#### \boxed{7}"),
    ],
)
def test_answers_in_json_verdicts_headings_and_conversations(source, truth, right, wrong):
    assert list_right(source, [right, wrong], truth) == [right]


def test_the_gsm8k_and_maths_scorers_read_a_worked_solution():
    for truth in (WORKED, r"Half of $144$ is $\boxed{72}$."):
        assert list_right("openai/gsm8k", ["#### 72", "#### 24"], truth) == ["#### 72"]
        for source in ("lighteval/MATH", "math_dapo"):
            assert list_right(source, [r"\boxed{72}", r"\boxed{24}"], truth) == [r"\boxed{72}"]


@pytest.mark.parametrize(
    ("sources", "form", "truth", "wrong_score"),
    [
        (["math_dapo", "math_dapo_reasoning", "aime24"], "So.\nAnswer: {}", "12", -1),
        (["math"], "So.\nAnswer: {}", "12", 0),
        ([f"numina_{name}" for name in NUMINA], r"So $\boxed{{{}}}$.", "12", 0),
        (["numina_cn_k12"], "So the answer is {}.", "12", 0),
        ([f"searchR1_{name}" for name in SEARCH_R1], "<answer> {} </answer>", {"target": np.array(["xii", "12"])}, 0),
    ],
)
def test_the_sources_of_verl_are_scored(sources, form, truth, wrong_score):
    for source in sources:
        assert [score(source, form.format(answer), truth) for answer in (12, 13)] == [1, wrong_score]


@pytest.mark.exhaustive
def test_check_finds_that_each_kind_of_ground_truth_scores_higher_than_a_wrong_answer(run, tmp_path):
    truths = {"final_answer": WORKED, "searchR1_nq": {"target": ["Rome"]}, "math": 0.00001, "numina_cn_k12": "x^2"}
    rows = [row("ox") | {"data_source": name, "reward_model": {"ground_truth": truths[name]}} for name in truths]
    settings = [f"data.train_files={write_lines(tmp_path / 'rows.jsonl', rows)}", "custom_reward_function.path=null"]
    lines = [line for line in check(load_config(run.overrides(*settings))) if line.startswith("Reward, ")]
    assert len(lines) == 4 and all(": 1 for its ground truth" in line and "0 for a wrong" in line for line in lines)


def test_search_r1_matches_the_last_tagged_answer_exactly():
    responses = {
        "<answer>Rome</answer><think>No.</think><answer>the  Eiffel Tower!</answer>": 1,
        "<answer>Eiffel Tower in Paris</answer>": 0,
        "Eiffel Tower": 0,
        "<answer></answer>": 0,
        "<answer>Eiffel Tower</answer>" * 11: 0.25,
    }
    assert {text: score("searchR1_nq", text, {"target": ["Eiffel Tower", "The"]}) for text in responses} == responses


def test_dapo_reads_an_answer_below_its_label():
    right = [
        "**Final Answer:**\n$$\n\\boxed{34}\n$$",
        "### Final Answer:\n\n\\[\n\\boxed{34}\n\\]\n",
        "Final Answer: In all 3 cases the sum is\n\n$$\nm + n = \\boxed{34}\n$$",
        "Final Answer:\n$$\n34\n$$",
        "Answer: The sum is $34$.",
        "\\boxed{34}\nAnswer: see above",
        "Answer: 34\nCheck: \\boxed{17} \\times 2",
        "<think>Answer: 3</think>\\boxed{34}",
    ]
    wrong = ["Final Answer:\n$$\n\\boxed{35}\n$$", "\\boxed{34}\nAnswer: 35", "Answer: 34, 35", "It is 34"]
    assert [score("math_dapo", text, "34") for text in right + wrong] == [1] * len(right) + [-1] * len(wrong)


@pytest.mark.parametrize("source", ["final_answer", "gsm8k", "lighteval/MATH", "math_dapo", "numina_olympiads"])
def test_a_ground_truth_of_any_type_means_its_value(source):
    cases = [
        (0.00001, "0.00001", "0.00002"),
        (2.5e-12, "0.0000000000025", "0"),
        (72.0, "72", "72.001"),
        (1e22, str(10**22), str(10**21)),
        (10**30 + 1, str(10**30 + 1), str(10**30)),
        (np.int64(7), "7", "8"),
        (np.float32(0.1), "1/10", "0.11"),
        (np.array([7]), "7", "8"),
        (Decimal("1.50"), "1.5", "1.05"),
        ('["15625"]', "15,625", "15"),
        ({"target": [3, 4]}, "4", "5"),
    ]
    if source != "gsm8k":
        cases += [("1250,5", "1250.5", "1250"), (float("-inf"), r"-\infty", r"\infty"), (False, "false", "true")]
    form = "#### {}" if source == "gsm8k" else r"\boxed{{{}}}"
    for truth, right, wrong in cases:
        assert list_right(source, [form.format(right), form.format(wrong)], truth) == [form.format(right)], truth


@pytest.mark.parametrize(
    ("source", "truth", "cause"),
    [
        ("math", "", "holds no answer"),
        ("math", float("nan"), "holds no answer|is missing"),
        ("math_dapo", r"So $\boxed{}$.", "holds no answer"),
        ("math_dapo", [1, 2], "one answer with several parts"),
        ("math_dapo", {"value": 1}, "is not text or a number"),
        ("gsm8k", "1250,5", "is not a number"),
        ("searchR1_nq", {"target": []}, "holds no answer"),
        ("final_answer", "She adds them all up. " * 8, "too long to be an answer"),
    ],
)
def test_a_ground_truth_that_no_response_could_match_is_refused_by_row(run, tmp_path, source, truth, cause):
    truths = ["1", "2", truth, "4"]
    rows = [row(WORDS[at]) | {"data_source": source, "reward_model": {"ground_truth": truths[at]}} for at in range(4)]
    settings = [f"data.train_files={write_lines(tmp_path / 'rows.jsonl', rows)}", "custom_reward_function.path=null"]
    with pytest.raises(UserError, match=rf"rows\.jsonl.*line 3.*({cause})"):
        list(check(load_config(run.overrides(*settings))))
