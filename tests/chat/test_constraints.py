"""Reading a constraint from a config, and refusing one that cannot be enforced."""

import json

import pytest

from tests.support.constraints import ORDER, SCHEMA
from tests.support.matrices import more
from verl_like import ConfigError, load_config
from verl_like.chat.constraints import read_constraint


def read(*overrides, config_name="ppo_trainer"):
    settings = load_config(overrides, config_name).rollout.val_kwargs
    return read_constraint(settings.json_schema, settings.regex, settings.choice, "rollout.val_kwargs")


def test_a_schema_is_a_file_text_or_a_mapping(tmp_path):
    file, config = tmp_path / "order.json", tmp_path / "run.yaml"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        file.write_text(json.dumps(ORDER, indent=2, ensure_ascii=False), encoding, newline="\r\n")
        assert read(f"rollout.val_kwargs.json_schema={file}") == SCHEMA
    assert read(f"rollout.val_kwargs.json_schema={json.dumps(ORDER)}") == SCHEMA
    config.write_text(json.dumps({"rollout": {"val_kwargs": {"json_schema": ORDER}}}, ensure_ascii=False))
    assert read(config_name=str(config)) == SCHEMA
    assert read("rollout.val_kwargs.json_schema={type: integer}").value == {"type": "integer"}
    assert read() is None


def test_the_command_line_takes_a_pattern_and_lists_of_text_as_they_are_typed():
    assert read(r"rollout.val_kwargs.regex=[a-z]{2,3}\d+(x|y)").value == r"[a-z]{2,3}\d+(x|y)"
    assert read("rollout.val_kwargs.choice=[yes,no,1]").value == ["yes", "no", "1"]
    assert load_config([r'rollout.stop=["\n\n","</answer>"]']).rollout.stop == ["\n\n", "</answer>"]
    assert load_config([r'rollout.stop="\n"']).rollout.stop == ["\n"]
    assert load_config(["actor_rollout_ref.rollout.stop=null"]).rollout.stop == []


def test_unquoted_choices_keep_their_spelling():
    typed = ["true", "null", "1.50", "1e3", "n/a", "not sure"]
    assert load_config([f"eval.choice=[{', '.join(typed)}]"]).eval.choice == typed


def chain_references(length):
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("json_schema", "regex", "choice", "cause"),
    [
        (ORDER, "a", None, "Set only one of eval.json_schema and eval.regex"),
        ("absent.json", None, None, "eval.json_schema=absent.json: No such file"),
        ('{"type": object}', None, None, "not valid JSON .*column 10"),
        (["a"], None, None, "must be an object"),
        ({"item": "string"}, None, None, 'names no "type"'),
        ({"name": "order", "schema": ORDER}, None, None, 'names no "type"'),
        ({"type": "array", "uniqueItems": True}, None, None, r'enforced: Unimplemented keys: \["uniqueItems"\]$'),
        ({"type": "string", "not": {}, "x-guidance": {"lenient": True}}, None, None, "Unimplemented keys"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, None, None, "oneOf"),
        ({"type": "string", "format": "postcode"}, None, None, "Unknown format: postcode"),
        ({"type": "array", "items": {"type": "object", "minProperties": 2}}, None, None, "minProperties"),
        ({"enum": [1, 2**60 + 1]}, None, None, "would be rounded"),
        ({"$ref": "other.json"}, None, None, "other.json"),
        ({"enum": ["a" * 2**18]}, None, None, "may have 262,144"),
        (chain_references(5000), None, None, "too complex"),
        more({"type": "array", "minItems": 10**9}, None, None, "too complex"),
        (None, r"(a)\1", None, "(?s)eval.regex: .*backreferences are not supported$"),
        (None, "a\\", None, "lone backslash"),
        (None, "", None, "not empty"),
        (None, "\ud800", None, "not valid text"),
        (None, None, [], "one or more texts"),
    ],
    ids=lambda value: f"{value!a:.20}",
)
def test_what_cannot_be_enforced_is_refused(json_schema, regex, choice, cause):
    with pytest.raises(ConfigError, match=cause):
        read_constraint(json_schema, regex, choice, "eval")
