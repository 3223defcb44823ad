"""An adapter means the same weights and prompt in `eval` and `generate` as in training."""

import shutil
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.adapters import load_adapted, save_adapter, update_json
from tests.support.faults import refusal
from tests.support.matrices import more
from tests.support.runs import REWARDS, WORDS, read_lines, row, write_lines
from verl_like.cli.commands import run_eval, run_generate

OLD, NEW = "a" * 40, "b" * 40
TEMPLATE = f"a b {tiny.TEMPLATE}"


@pytest.fixture
def asked(tmp_path):
    return [
        f"eval.files={write_lines(tmp_path / 'rows.jsonl', map(row, WORDS))}",
        f"reward.custom_reward_function.path={REWARDS}",
        *("data.max_response_length=6", "model.dtype=float32", "eval.n=1", "eval.temperature=0"),
        *("trainer.launcher=local", f"eval.output={tmp_path / 'eval'}"),
    ]


@pytest.fixture
def compare(asked, tmp_path):
    """Return a function that evaluates a model against a folder, and returns the responses of each."""

    def evaluate(expected, *settings):
        run_eval([*asked, *settings, f"eval.against={expected}"])
        records = read_lines(tmp_path / "eval/results.jsonl")[-2:]
        assert not list((tmp_path / "eval").rglob("*.safetensors"))
        files = (tmp_path / "eval" / record["samples"] for record in records)
        return [[line["samples"][0]["output"] for line in read_lines(file)] for file in files]

    return evaluate


def merge_with_peft(base, adapter, folder, template=tiny.TEMPLATE):
    load_adapted(str(base), adapter).merge_and_unload().save_pretrained(folder)
    tiny.tokenizer(template).save_pretrained(folder)
    return folder


def test_an_adapter_has_its_own_template_and_takes_another_adapter(model_path, compare, tmp_path):
    first = save_adapter(model_path(), tmp_path / "first")
    tiny.tokenizer(TEMPLATE).save_pretrained(first)
    merged = merge_with_peft(model_path(), first, tmp_path / "merged", TEMPLATE)
    expected, found = compare(merged, f"model.path={first}")
    assert found == expected

    second = save_adapter(str(merged), tmp_path / "second", target_modules=["o_proj", "up_proj"])
    both = merge_with_peft(merged, second, tmp_path / "both", TEMPLATE)
    expected_of_both, found = compare(both, f"model.path={first}", f"model.lora_adapter_path={second}")
    assert found == expected_of_both != expected


@pytest.mark.exhaustive
def test_generate_uses_the_adapters_template(model_path, asked, tmp_path):
    adapter = save_adapter(model_path(), tmp_path / "adapter")
    tiny.tokenizer(TEMPLATE).save_pretrained(adapter)
    merged = merge_with_peft(model_path(), adapter, tmp_path / "merged", TEMPLATE)
    for model in (adapter, merged):
        run_generate([*asked, f"model.path={model}", f"eval.output={tmp_path / 'out' / model.name}.jsonl"])
    assert read_lines(tmp_path / "out/adapter.jsonl") == read_lines(tmp_path / "out/merged.jsonl")
    assert len(list((tmp_path / "out").iterdir())) == 2


@pytest.mark.parametrize(
    "settings",
    [["model.path=team/adapter", "model.revision=v1"], ["model.lora_adapter_path=team/adapter"]],
    ids=["revision_of_adapter", "commit_of_base"],
)
def test_an_adapter_on_the_hub_and_its_base_are_read_at_their_revisions(
    model_path, compare, tmp_path, monkeypatch, settings
):
    base, adapter = (tmp_path / f"hub/models--team--{name}" for name in ("tiny", "adapter"))
    for commit, seed, target in ((OLD, 0, "v_proj"), (NEW, 1, "down_proj")):
        shutil.copytree(model_path(seed=seed), base / "snapshots" / commit)
        saved = save_adapter(model_path(), adapter / "snapshots" / commit, target_modules=[target])
        update_json(saved / "adapter_config.json", base_model_name_or_path="team/tiny", revision=OLD)
    for repository in (base, adapter):
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(NEW)
        (repository / "refs/v1").write_text(OLD)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    meant = adapter / "snapshots" / (OLD if "model.revision=v1" in settings else NEW)
    expected, found = compare(merge_with_peft(model_path(), meant, tmp_path / "merged"), *settings)
    assert found == expected


@pytest.mark.parametrize("command", [run_eval, more(run_generate)])
def test_an_adapter_is_not_applied_to_itself(model_path, asked, tmp_path, capsys, command):
    adapter = save_adapter(model_path(), tmp_path / "adapter")
    twice = [f"model.path={adapter}", f"model.lora_adapter_path={adapter}"]
    assert "Remove model.path" in refusal(command, [*asked, *twice], capsys)


@pytest.mark.exhaustive
def test_an_adapter_that_cannot_be_merged_is_refused_by_its_key_and_leaves_nothing(model_path, asked, tmp_path, capsys):
    adapter = save_adapter(model_path(), tmp_path / "adapter", use_dora=True)
    message = refusal(run_eval, [*asked, f"model.path={model_path()}", f"eval.against={adapter}"], capsys)
    assert f"eval.against={adapter} has use_dora" in message and not list((tmp_path / "eval").glob(".merged*"))


@pytest.mark.exhaustive
def test_a_run_that_format_1_merged_in_bfloat16_is_scored_as_base_and_adapter(format_1, compare, monkeypatch):
    monkeypatch.chdir(format_1)
    merged = merge_with_peft("fsdp_model", "half/global_step_1/actor/lora_adapter", Path("merged"))
    for name in ("chat_template.jinja", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"half/global_step_1/actor/huggingface/{name}", merged)
    expected, found = compare(merged, "model.path=half")
    assert found == expected
