"""The scorer of JSON answers."""

import json

import pytest

from verl_like.rewards import compute_score

TRUTH = {"item": "café {mug}", "quantity": 1, "size": None, "extras": {"wrap": True, "tags": ["a", "b"]}}
RIGHT = json.dumps(TRUTH, ensure_ascii=False)
WRONG = json.dumps(TRUTH | {"quantity": 2})


@pytest.mark.parametrize("truth", [TRUTH, RIGHT])
@pytest.mark.parametrize(
    "response",
    [
        RIGHT,
        json.dumps(dict(reversed(TRUTH.items())) | {"quantity": 1.0}, indent=2),
        f'Here is the "order" [1]:\n```json\n{RIGHT}\n```\nIt\'s done.<|im_end|>',
        f"<think>Perhaps {WRONG}, or {{</think>{RIGHT}",
        f"Perhaps {WRONG}</think><answer>{RIGHT}</answer>",
        f"{RIGHT}, so \\boxed{{{RIGHT}}}",
    ],
)
def test_the_right_object_is_found_however_it_is_written(response, truth):
    result = compute_score("json", response, truth)
    assert json.loads(result.pop("pred")) == TRUTH
    assert result == {"score": 1, "acc": 1, "valid_json": 1, "fields": 1}


@pytest.mark.parametrize(
    "response",
    [
        "",
        f"{WRONG} {RIGHT}",
        f"```json\n{RIGHT}\n```\n```json\n{WRONG}\n```",
        f"[{WRONG}, {RIGHT}]",
        f'{{"candidates": [{RIGHT}',
        f"{RIGHT} {WRONG[:-1]}",
        RIGHT.replace('"quantity": 1', '"quantity": 2, "quantity": 1'),
        RIGHT.replace('"wrap": true', '"wrap": false, "wrap": true'),
        RIGHT.replace("null", "NaN"),
        RIGHT[:-1],
        repr(TRUTH),
        f"<think>{RIGHT}",
        pytest.param('{"a":' * 50_000, id="deep and open"),
        pytest.param('{"a":' * 50_000 + "1" + "}" * 50_000, id="deep"),
    ],
)
def test_hedged_or_broken_json_is_no_answer(response):
    assert compute_score("json", response, TRUTH) == {"score": 0, "acc": 0, "valid_json": 0, "fields": 0, "pred": None}


@pytest.mark.parametrize(
    ("answer", "share"),
    [
        (TRUTH | {"quantity": "1"}, 3 / 4),
        (TRUTH | {"quantity": True}, 3 / 4),
        (TRUTH | {"extras": {"wrap": True, "tags": ["b", "a"]}}, 3 / 4),
        (TRUTH | {"colour": None}, 4 / 5),
        ({"quantity": 1}, 1 / 4),
        ({"order": TRUTH}, 0),
    ],
)
def test_a_wrong_missing_or_extra_field_costs_its_share(answer, share):
    result = compute_score("json", json.dumps(answer), TRUTH)
    assert (result["score"], result["fields"], result["acc"], result["valid_json"]) == (share, share, 0, 1)


def test_arrays_and_strings_with_markers_are_compared_as_values():
    assert compute_score("json", 'So: [1, {"a": 2}, 4]', [1, {"a": 2}, 3])["fields"] == 2 / 3
    assert compute_score("json", '{"tag": "</think>"}', {"tag": "</think>"})["acc"] == 1


@pytest.mark.parametrize("truth", ["72", 72, '{"a": 1, "a": 2}', "{'a': 1}", {"a": float("nan")}])
def test_a_ground_truth_that_nothing_could_match_is_refused(truth):
    with pytest.raises(ValueError, match="the ground truth"):
        compute_score("json", "{}", truth)
