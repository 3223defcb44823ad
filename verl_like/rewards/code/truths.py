"""Reading a ground truth as tests. Its keys tell which form it has, whatever the row's `data_source`."""

import json
import keyword
from collections.abc import Mapping
from typing import Any

from verl_like.data.formats.values import is_nan
from verl_like.rewards.code.asserts import AssertTests, read_assert_list, read_check_function
from verl_like.rewards.code.input_output import InputOutputTests, read_input_output

Tests = AssertTests | InputOutputTests

_FORMS = "prompt, test and entry_point; or test_list; or inputs and outputs"


def read_tests(ground_truth: Any, is_split: bool) -> Tests:
    """Read a ground truth, or its JSON. With `is_split`, a `check` function is many tests. Raises ValueError."""
    truth = _read_fields(ground_truth)
    if "inputs" in truth or "outputs" in truth:
        return read_input_output(truth.get("inputs"), truth.get("outputs"), _get_name(truth, "fn_name"))
    entry_point = _get_name(truth, "entry_point")
    if tests := _list_texts(truth, "test_list") or _list_texts(truth, "assert_case"):
        setup = "\n".join([*_list_texts(truth, "test_imports"), *_list_texts(truth, "test_setup_code")])
        return read_assert_list(tuple(test.strip() for test in tests), setup, entry_point)
    if "test" not in truth:
        raise ValueError(f"the ground truth has no tests. Give it {_FORMS}.")
    if not entry_point:
        raise ValueError("the ground truth has a test but no entry_point. Name the function that is tested.")
    prompt, test = ("\n".join(_list_texts(truth, key)) for key in ("prompt", "test"))
    return read_check_function(prompt, test, entry_point, is_split)


def _read_fields(ground_truth: Any) -> dict[str, Any]:
    """Return the fields that have a value: Parquet gives every row the fields of all. A bare list is a `test_list`."""
    if isinstance(ground_truth, str | bytes):
        try:
            truth = json.loads(ground_truth)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the ground truth is not JSON ({error}). It must be an object with {_FORMS}.") from None
    else:
        truth = _to_plain(ground_truth)
    if isinstance(truth, list):
        return {"test_list": truth}
    if not isinstance(truth, dict):
        raise ValueError(f"the ground truth {truth!r:.60} holds no tests. It must be an object with {_FORMS}.")
    return {key: value for key, value in truth.items() if value not in (None, "", []) and not is_nan(value)}


def _to_plain(value: Any) -> Any:
    """Convert the arrays in which pandas holds lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _to_plain(item) for key, item in value.items()}
    return [_to_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _list_texts(truth: Mapping[str, Any], key: str) -> list[str]:
    value = truth.get(key, [])
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"the ground truth's {key} must be Python code as text, not {value!r:.60}.")
    return texts


def _get_name(truth: Mapping[str, Any], key: str) -> str | None:
    name = truth.get(key)
    if name is not None and not (isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)):
        raise ValueError(f"the ground truth's {key} must be the name of a function, not {name!r:.60}.")
    return name
