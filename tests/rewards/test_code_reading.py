"""What code rewards do outside the sandbox: find the code, read the tests, and compare outputs."""

import json
import math

import pandas as pd
import pytest

from verl_like.rewards.code.driver import wire
from verl_like.rewards.code.extraction import extract_program
from verl_like.rewards.code.input_output import is_same_text
from verl_like.rewards.code.truths import read_tests

PROMPT = 'import math\n\ndef helper(x):\n    return x + 1\n\ndef f(x):\n    """Add one to the floor."""\n'
BODY = "    y = math.floor(x)\n    if y:\n        return helper(y)\n    return 1"
WHOLE = f"def f(x):\n{BODY}"
CHECK = "def check(candidate):\n    assert candidate(2.5) == 3\n"


@pytest.mark.parametrize(
    "response",
    [
        BODY,
        BODY.strip(),
        BODY.replace("    ", "\t"),
        BODY.replace("\n", "\r\n"),
        WHOLE,
        PROMPT + BODY,
        f"```python\n{BODY}\n```",
        "```python\nreturn helper(math.floor(x))\n```",
        f"{BODY}\n```\nThat is all.",
        f"{BODY}\n\ndef g(x):\n    return (x +",
        f"{BODY}<|endoftext|>",
        f"Here it is: ```python\n{WHOLE}```",
        f"Cut off:\n```Python3\n{WHOLE}",
        f"~~~py\n{WHOLE}\n~~~",
        "1. Write it:\n   ```python\n   def f(x):\n       return helper(int(x))\n   ```",
        f"```python\ndef f(x): return 0\n```\nNo, better:\n```\n{WHOLE}\n```\nRun:\n```bash\npython f.py\n```",
        f"```python\ndef f(x): return (\n```python\n{WHOLE}\n```",
        f"<think>```python\ndef f(x): return 0\n```</think>\n{BODY}",
        f"I reason, as the prompt had me.\n```python\n</think>```python\n{WHOLE}\n```<|im_end|>",
        f"```python\nfrom __future__ import annotations\n{WHOLE}\nif __name__ == '__main__':\n    f(input())\n```",
        '```python\ndef f(x):\n    return len("<s>") * (len("a```b") == 5)\n```',
        "    def f(y):\n        return 3\n    return f(x)",
    ],
)
def test_an_answer_is_found_in_any_usual_form(response):
    namespace = {"__name__": "solution"}
    exec(PROMPT, namespace)
    exec(extract_program(response, PROMPT, "f"), namespace)
    assert namespace["f"](2.5) == 3


@pytest.mark.parametrize(
    "response",
    [
        "",
        " \n",
        "```python\n```",
        "I do not know how.",
        f"<think>```python\n{WHOLE}\n```",
        "```c\nint f;\n```",
        "\0",
        "(" * 9999,
    ],
    ids=lambda response: repr(response[:20]),
)
def test_a_response_without_valid_code_has_no_program(response):
    assert extract_program(response, PROMPT, "f") is None


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        ("print(1)", "not JSON"),
        (3, "holds no tests"),
        ("{}", "has no tests"),
        ({"inputs": [], "outputs": []}, "has no tests"),
        ({"inputs": ["1"], "outputs": ["1", "2"]}, "same length"),
        ({"inputs": ["1"], "outputs": [None]}, "test 1 .* must be text"),
        ({"inputs": ["[1"], "outputs": ["1"], "fn_name": "f"}, "test 1 .* cannot be read"),
        ({"inputs": [[1]], "outputs": [1], "fn_name": "f()"}, "fn_name must be the name"),
        ({"test_list": []}, "has no tests"),
        ({"test_list": ["assert f(1)", "f(1) == 2"]}, "test 2 .* asserts nothing"),
        ({"test_list": ["def test():\n    assert f(1)"]}, "asserts nothing"),
        ({"test_list": ["assert f(1"]}, "test 1 .* not valid Python"),
        ({"test_list": ["assert 1 == 1"]}, "nothing of the answer"),
        ({"test_list": [1]}, "must be Python code"),
        ({"prompt": PROMPT, "test": CHECK}, "no entry_point"),
        ({"prompt": "Write a function.", "test": CHECK, "entry_point": "f"}, "prompt is not valid Python"),
        ({"prompt": PROMPT, "test": "def check(f):\n    assert True", "entry_point": "f"}, "has no tests"),
        ({"prompt": PROMPT, "test": "def test(f):\n    assert f(1)", "entry_point": "f"}, "has no tests"),
    ],
)
def test_a_ground_truth_that_could_not_tell_right_from_wrong_is_refused(truth, message):
    with pytest.raises(ValueError, match=message):
        read_tests(truth, is_split=False)


def test_every_form_reads_the_same_from_json_and_from_one_parquet_column(tmp_path):
    truths = [
        {"prompt": PROMPT, "test": CHECK, "entry_point": "f"},
        {"test_list": ["assert f(1) == 2", "assert f(2) == 3"], "test_imports": ["import math"]},
        {"inputs": ["1\n", ""], "outputs": ["2", ""]},
        {"inputs": ["1\n[2]"], "outputs": ["3"], "fn_name": "f"},
    ]
    pd.DataFrame({"truth": truths}).to_parquet(tmp_path / "rows.parquet")
    expected = [read_tests(truth, is_split=False) for truth in truths]
    assert list(map(len, expected)) == [1, 2, 2, 1]
    as_columns = pd.DataFrame(truths).to_dict("records")  # A missing field is NaN.
    for stored in (map(json.dumps, truths), pd.read_parquet(tmp_path / "rows.parquet")["truth"], as_columns):
        assert [read_tests(truth, is_split=False) for truth in stored] == expected


def test_outputs_are_compared_by_words_and_only_decimals_have_a_tolerance():
    same = [("1 2 \r\n\n3", "1  2\n3\n"), ("0.3333333", "0.333333"), ("2", "2.000"), ("2.0", "2"), ("1e-9", "0.0")]
    different = [("1 2", "1\n2"), ("2 1", "1 2"), ("yes", "YES"), ("", "0"), ("1\n1", "1"), ("007", "7"), ("20", "2")]
    different += [
        ("1000000001", "1000000000"),
        ("1000001.0", "1000000"),
        ("nan", "1.5"),
        ("1e999", "1.5"),
        ("0.34", "0.33"),
    ]
    assert [pair for pair in same + different if is_same_text(*pair)] == same


def test_the_wire_format_keeps_every_value_and_refuses_anything_else():
    value = [None, True, 1, 1.0, -0.0, math.inf, math.nan, -(7**99), "", "a ]\n\ud800é", [[], [False]]]
    assert repr(wire.loads(wire.dumps(value))) == repr(value)
    for line in ("", "[", "]", "i1 i2", "[ i1 ] ]", "sz", "__import__"):
        with pytest.raises((ValueError, LookupError)):
            wire.loads(line)
