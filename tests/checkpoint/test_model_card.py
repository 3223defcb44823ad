"""Model cards: their code is run as it stands, and their lineage outlives the runs that it names."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support import oracle, tiny_vision
from tests.support.adapters import save_adapter, update_json
from tests.support.cards import (
    TEMPLATE,
    export_to,
    find_code,
    find_in_files,
    read_card,
    read_metadata,
    read_request,
    read_stages,
    run_snippet,
)
from tests.support.matrices import more
from tests.support.runs import WORDS, Run, row, write_lines
from tests.support.saved_runs import same_weights
from tests.support.servers import ServerProcess
from verl_like import UserError, load_config, train
from verl_like.checkpoint.lineage import MAX_FILE_BYTES
from verl_like.sampling.inputs import read_inputs

COMMIT = "c" * 40
SECRET = "sk-made-up-0123456789"
SYSTEM = {"role": "system", "content": "name the animal"}
PROMPT_KEYS = ["data.instruction=be brief", "+data.apply_chat_template_kwargs.mood=calm"]
LORA = ["model.lora_rank=4", "model.lora_alpha=64"]


def ask(word):
    return [SYSTEM, {"role": "user", "content": word}]


def train_on(directory, model, rows, *settings):
    """Train one step of a supervised algorithm, and return the config."""
    directory.mkdir(parents=True, exist_ok=True)
    data = write_lines(directory.with_name(f"{directory.name}-rows.jsonl"), rows)
    common = ["algorithm=sft", "model.dtype=float32", "trainer.launcher=local", "trainer.total_training_steps=1"]
    own = [f"model.path={model}", f"data.train_files={data}", f"trainer.default_local_dir={directory}"]
    config = load_config([*common, *own, "data.train_batch_size=4", "actor.optim.lr=1e-2", *settings])
    train(config)
    return config


def train_grpo(directory, model, *settings):
    """Train two steps. The samples of the second have the log-probs of the weights of global_step_1."""
    directory.mkdir(parents=True)
    data = write_lines(directory / "animals.jsonl", [row(word, prompt=ask(word)) for word in WORDS])
    steps = ["trainer.total_training_steps=2", "trainer.save_freq=1"]
    return Run(directory, model).train(f"data.train_files={data}", *PROMPT_KEYS, *steps, *settings)


def assert_is_the_trained_policy(directory, run, **filled_in):
    """The card's code gives a question the tokens that the run gave it, and its model has the run's log-probs."""
    sample = run.samples(2)[0]
    [question] = [word for word in WORDS if f"u {word} be brief" in sample["input"]]
    variables = run_snippet(directory, question=question, **filled_in)
    prompt, response = sample["prompt_ids"], sample["response_ids"]
    assert variables["inputs"]["input_ids"].tolist() == [prompt]
    expected = torch.tensor(sample["rollout_log_probs"])
    torch.testing.assert_close(oracle.log_probs(variables["model"], prompt, response), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(oracle.log_probs(oracle.load(run.model), prompt, response), expected, atol=1e-2)
    answer = variables["output"][0, len(prompt) :].tolist()
    trained = oracle.load(run.role(1) / "huggingface")
    assert oracle.logits(trained, prompt, answer).argmax(-1).tolist() == answer and 0 < len(answer) <= 10
    return variables


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("machine")


@pytest.fixture(scope="module")
def base(root, model_path):
    """A snapshot in the Hub's cache, whose files name paths as those of older releases of Transformers do."""
    snapshot = shutil.copytree(model_path(template=TEMPLATE), root / "hub/models--team--tiny/snapshots" / COMMIT)
    update_json(snapshot / "config.json", projector={"_name_or_path": str(root / "projector"), "size": 1})
    update_json(snapshot / "tokenizer_config.json", dictionary_file=str(root / "words.txt"))
    update_json(snapshot / "generation_config.json", repetition_penalty=5.0)
    return snapshot


@pytest.fixture(scope="module")
def grpo(root, base):
    """GRPO from the best model of SFT, whose run is then deleted."""
    rows = [{"messages": [*ask(word), {"role": "assistant", "content": "a"}]} for word in WORDS]
    validation = write_lines(root / "held.jsonl", rows[:2])
    train_on(root / "sft", base, rows, f"data.val_files={validation}", "trainer.total_training_steps=2")
    parent = shutil.move(root / "sft/best_model", root / "moved")
    shutil.rmtree(root / "sft")
    validation = write_lines(root / "val.jsonl", [row("cat", prompt=ask("cat"))])
    secret = f"+reward.judge.request.api_key={SECRET}"
    return train_grpo(root / "grpo", parent, f"data.val_files={validation}", secret)


@pytest.fixture(scope="module")
def lora(root, model_path):
    return train_grpo(root / "lora", model_path(template=TEMPLATE), *LORA)


def test_the_snippet_of_a_full_model(grpo, tmp_path):
    assert_is_the_trained_policy(export_to(tmp_path / "full", grpo.role(1).parent), grpo)


def test_the_snippet_of_a_merged_model(lora, tmp_path):
    assert_is_the_trained_policy(export_to(tmp_path / "merged", lora.role(1).parent), lora)


def test_the_snippet_of_an_adapter_on_a_local_base(lora, tmp_path):
    adapter = export_to(tmp_path / "adapter", lora.role(1).parent, "export.adapter=true")
    assert_is_the_trained_policy(adapter, lora, base_path=lora.model)
    assert f"applies only to `{Path(lora.model).name}`" in read_card(adapter)
    assert read_metadata(adapter).base_model is None and read_metadata(adapter).library_name == "peft"


def test_the_snippet_of_an_adapter_finds_a_base_from_the_hubs_cache(base, root, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(root / "hub"))
    run = train_grpo(tmp_path / "run", base, *LORA)
    adapter = export_to(tmp_path / "adapter", run.role(1).parent, "export.adapter=true")
    assert_is_the_trained_policy(adapter, run)
    assert (read_metadata(adapter).base_model, read_metadata(adapter).base_model_relation) == ("team/tiny", "adapter")
    assert json.loads((adapter / "adapter_config.json").read_text())["revision"] == COMMIT


def test_a_card_has_every_stage_since_the_hubs_model(grpo, tmp_path):
    exported = export_to(tmp_path / "out", grpo.role(1).parent)
    final, [sft, own] = grpo.directory / "final_model", read_stages(grpo.directory / "final_model")
    assert f"`team/tiny` at commit `{COMMIT}`, trained for 2 steps of `sft`, then trained for 2" in read_card(final)
    assert [each["name"] for each in sft["data"] + own["data"]] == ["sft-rows.jsonl", "animals.jsonl"]
    assert (sft["reward"], own["reward"]) == ("", "the function compute_score") and "validation/loss" in sft["scores"]
    metadata, scores = read_metadata(final), {k: v for k, v in grpo.metrics[2].items() if k.startswith("val-core/")}
    assert (metadata.base_model, metadata.base_model_relation, metadata.license) == ("team/tiny", "finetune", None)
    assert (metadata.pipeline_tag, metadata.tags) == ("text-generation", ["verl-like", "sft", "grpo"])
    assert scores and scores.items() <= {each.metric_type: each.metric_value for each in metadata.eval_results}.items()
    assert read_stages(exported)[0] == sft and read_metadata(exported).eval_results is None  # Step 1 was not validated.


def test_no_exported_file_has_a_path_a_secret_or_a_users_code(grpo, lora, root, tmp_path):
    (grpo.directory / "best_model/my_reward.py").write_text("pass")
    models = [grpo.directory / "final_model", grpo.directory / "best_model", lora.directory / "final_model"]
    exports = [
        export_to(tmp_path / "best", models[1]),
        export_to(tmp_path / "run", lora.directory),
        export_to(tmp_path / "adapter", models[2], "export.adapter=true"),
    ]
    assert find_in_files(grpo.role(1).parent, root) and find_in_files(lora.role(1), lora.model)  # The search works.
    for directory in (*models, *exports):
        assert not find_in_files(directory, SECRET)
        with_paths = find_in_files(directory, root.parent, Path(__file__).parents[1])
        assert with_paths == [file.name for file in directory.rglob("adapter_config.json")]  # Its local base.
    assert not [file for directory in exports for file in directory.rglob("*.py")]
    assert same_weights(exports[0], models[1]) and read_card(exports[0]) == read_card(models[1])
    assert {file.name for file in exports[2].iterdir()} >= {"adapter_model.safetensors", "tokenizer.json"}
    assert "PeftModel" in read_card(exports[2]) and not (exports[2] / "config.json").exists()


def test_an_exported_model_keeps_an_edited_card_unless_its_prompt_is_to_go(grpo, tmp_path):
    first = export_to(tmp_path / "first", grpo.directory / "final_model")
    (first / "README.md").write_text(read_card(first) + "My notes.")
    assert read_card(export_to(tmp_path / "second", first, "export.dtype=bfloat16")).endswith("My notes.")
    hidden = export_to(tmp_path / "hidden", first, "export.show_prompt=false")
    assert find_in_files(first, SYSTEM["content"]) and not find_in_files(hidden, SYSTEM["content"], "be brief")
    assert run_snippet(hidden)["model"]
    with pytest.raises(UserError, match=r"was rounded to bfloat16, so export\.dtype=float32 needs its master weights"):
        export_to(tmp_path / "third", tmp_path / "second", "export.dtype=float32")
    with pytest.raises(UserError, match="holds only the 'actor'"):
        export_to(tmp_path / "third", first, "export.role=critic")
    (first / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"has lost its 'model\.safetensors'"):
        export_to(tmp_path / "third", first)


@pytest.mark.exhaustive
def test_a_final_model_is_exported_without_checkpoints_or_from_the_master_weights_of_one(run, tmp_path):
    final = run.train("model.dtype=bfloat16").directory / "final_model"
    master = export_to(tmp_path / "master", run.directory, "export.dtype=float32")
    assert same_weights(export_to(tmp_path / "float32", final, "export.dtype=float32"), master)
    assert not same_weights(master, final)
    shutil.rmtree(run.role(1).parent)
    assert same_weights(export_to(tmp_path / "out", run.directory), final)


@pytest.mark.exhaustive
def test_a_run_that_hides_its_prompt_hides_it_in_later_exports(run, tmp_path):
    run.train("data.system_prompt=my own rules", "export.show_prompt=false")
    for directory in (run.directory / "final_model", export_to(tmp_path / "hidden", run.directory)):
        assert not find_in_files(directory, "my own rules")
    assert "my own rules" in read_card(export_to(tmp_path / "shown", run.directory, "export.show_prompt=true"))


def test_a_hub_model_that_is_read_offline_is_named_without_a_warning(base, root, run, monkeypatch, caplog):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(root / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    final = run.train("model.path=team/tiny", f"model.revision={COMMIT}").directory / "final_model"
    assert read_metadata(final).base_model == "team/tiny" and "left out of the model card" not in caplog.text


@pytest.mark.parametrize("parent", ["run", *map(more, ("checkpoint", "adapter", "merged adapter", "adapter in model"))])
def test_a_parent_may_be_named_in_any_way_and_a_resume_keeps_it(lora, parent, tmp_path, caplog):
    copy = shutil.copytree(lora.directory, tmp_path / "parent")
    adapter = export_to(copy / "adapter", copy, "export.adapter=true")
    settings = {
        "run": f"model.path={copy}",
        "checkpoint": f"model.path={copy / 'global_step_1'}",
        "adapter": f"model.lora_adapter_path={adapter}",
        "merged adapter": f"model.path={adapter}",
        "adapter in model": f"model.lora_adapter_path={copy / 'final_model/lora_adapter'}",
    }
    child = Run(tmp_path / "child", lora.model).train(settings[parent])
    for file in (*copy.rglob("lineage.json"), copy / "metrics.jsonl"):
        file.write_text("")
    child.train(settings[parent], "trainer.total_training_steps=2")
    assert [line for line in caplog.messages if "Changed" in line or "lineage" in line] == [
        "Changed since the checkpoint: trainer.total_training_steps: 1 -> 2"
    ]
    shutil.rmtree(copy)
    first, second = read_stages(exported := export_to(tmp_path / "out", child.directory))
    assert (first["steps"], second["steps"]) == (1 if parent == "checkpoint" else 2, 2)
    assert first["start"]["name"] == Path(lora.model).name
    assert set(find_in_files(exported, tmp_path.parent)) <= {"adapter_config.json"}


@pytest.mark.exhaustive
def test_an_adapter_on_top_of_a_merged_one_does_not_claim_their_base(base, tmp_path):
    first = save_adapter(base, tmp_path / "first")
    run = Run(tmp_path / "run", first).train(*LORA)
    adapter = export_to(tmp_path / "second", run.directory, "export.adapter=true")
    assert (read_metadata(adapter).base_model, read_metadata(adapter).base_model_relation) == ("team/tiny", "finetune")
    assert "with the adapter `first` merged into it" in read_card(adapter)


@pytest.mark.parametrize("damage", ["markup", *map(more, ("huge", "nested", "type"))])
def test_a_parents_lineage_is_not_trusted(grpo, damage, tmp_path, caplog):
    parent = shutil.copytree(grpo.directory / "final_model", tmp_path / "parent")
    lineage = json.loads((parent / "lineage.json").read_text())
    text = "x`\n---\nlicense: mit\n---\n```python\nimport os\n```\n<img src=x>"
    lineage["stages"][0] |= {"reward": text, "algorithms": [[text, 1]], "settings": {text: text}, "role": text}
    content = {
        "markup": json.dumps(lineage),
        "huge": json.dumps(lineage) + " " * MAX_FILE_BYTES,
        "nested": "[" * 100_000,
        "type": json.dumps(lineage | {"stages": [lineage["stages"][0] | {"steps": "many"}]}),
    }
    (parent / "lineage.json").write_text(content[damage])
    final = Run(tmp_path / "run", parent).train().directory / "final_model"
    assert len(read_stages(final)) == (3 if damage == "markup" else 1)
    assert ("is left out of the model card" in caplog.text) == (damage != "markup")
    assert "import os" not in find_code(read_card(final), "python") and read_metadata(final).license is None
    outside_of_code = "".join(read_card(final).split("\n---\n", 1)[1].replace("```", "").split("`")[::2])
    assert "<img" not in outside_of_code


@pytest.mark.parametrize("is_chat", [True, more(False)])
@pytest.mark.parametrize("kind", ["full", more("adapter")])
def test_the_snippet_of_a_reward_model(model_path, tmp_path, is_chat, kind):
    def reply(text):
        return [{"role": "assistant", "content": text}] if is_chat else text

    rows = [{"prompt": ask(word) if is_chat else word, "chosen": reply("a"), "rejected": reply("b")} for word in WORDS]
    model = model_path(template=TEMPLATE)
    config = train_on(tmp_path / "rm", model, rows, "algorithm=rm", *(LORA if kind == "adapter" else []))
    exported = export_to(tmp_path / "out", tmp_path / "rm", f"export.adapter={kind == 'adapter'}")
    filled_in = {"base_path": model} if kind == "adapter" else {}
    variables = run_snippet(exported, question=WORDS[0], response="a", **filled_in)
    trained_ids = list(read_inputs(config).order.prompts[0].sequences[0].token_ids)
    assert variables["inputs"]["input_ids"].tolist() == [trained_ids]
    trained = oracle.load_reward_model(tmp_path / "rm/global_step_1/actor/huggingface")
    assert variables["score"] == pytest.approx(trained(torch.tensor([trained_ids])).logits.item(), abs=1e-4)
    assert read_metadata(exported).pipeline_tag == "text-classification" and "serve" not in read_card(exported)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["full", "adapter"])
def test_the_snippet_of_a_critic(model_path, tmp_path, kind):
    run = train_grpo(tmp_path / "run", model_path(template=TEMPLATE), "algorithm=ppo", "critic.model.lora_rank=2")
    exported = export_to(tmp_path / "out", run.directory, "export.role=critic", f"export.adapter={kind == 'adapter'}")
    sample = run.samples(2)[0]
    [question] = [word for word in WORDS if f"u {word} be brief" in sample["input"]]
    filled_in = {"base_path": run.model} if kind == "adapter" else {}
    variables = run_snippet(exported, question=question, response="a", **filled_in)
    ids = [*sample["prompt_ids"], variables["tokenizer"].convert_tokens_to_ids("a")]
    expected = oracle.load_critic(run.role(2, "critic") / "huggingface")(torch.tensor([ids])).logits[0, :, 0]
    assert variables["values"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("adds_eos", [more(False), True])
def test_the_snippet_of_a_model_that_trained_on_plain_text(model_path, tmp_path, adds_eos):
    model = shutil.copytree(model_path(), tmp_path / "model")
    if adds_eos:
        processor = json.loads((model / "tokenizer.json").read_text())["post_processor"]
        processor["single"].append({"SpecialToken": {"id": "</s>", "type_id": 0}})
        processor["special_tokens"]["</s>"] = {"id": "</s>", "ids": [2], "tokens": ["</s>"]}
        update_json(model / "tokenizer.json", post_processor=processor)
    rows = [{"prompt": word, "completion": " a"} for word in WORDS]
    config = train_on(tmp_path / "sft", model, rows, "data.instruction=is")
    variables = run_snippet(final := tmp_path / "sft/final_model", question=WORDS[0])
    assert variables["inputs"]["input_ids"].tolist() == [list(read_inputs(config).order.prompts[0].token_ids)]
    route, body = read_request(read_card(final))
    assert (route, body["prompt"]) == ("/v1/completions", "Your text here is")


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llava", "gemma3", "idefics3"])
def test_the_snippet_of_a_vision_model(tmp_path, family):
    model = tiny_vision.save_model(tmp_path / "model", family)
    for index in range(4):
        (tmp_path / f"{index}.png").write_bytes(tiny_vision.png(index))
    rows = [
        {"messages": [*ask(f"{word}<image>"), {"role": "assistant", "content": "a"}], "images": [f"{index}.png"]}
        for index, word in enumerate(WORDS[:4])
    ]
    inputs = read_inputs(train_on(tmp_path / "sft", model, rows))
    shutil.copy(tmp_path / "0.png", (final := tmp_path / "sft/final_model") / "image.png")
    variables = run_snippet(final, question=WORDS[0])
    trained_ids = inputs.template.to_model_token_ids(inputs.order.prompts[0].token_ids)
    assert variables["inputs"]["input_ids"].tolist() == [trained_ids] and "pixel_values" in variables["inputs"]
    assert read_metadata(final).pipeline_tag == "image-text-to-text" and not find_in_files(final, tmp_path.parent)


@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("kind", ["full", "adapter"])
def test_the_cards_request_gets_the_snippets_answer_from_the_server(grpo, base, root, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("HF_HUB_CACHE", str(root / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(root / "hub"))
    run = grpo if kind == "full" else train_grpo(tmp_path / "run", base, *LORA)
    final = export_to(tmp_path / "out", run.directory, f"export.adapter={kind == 'adapter'}")
    _, request = find_code(read_card(final), "bash").split("\n", 1)
    with ServerProcess(final, tmp_path / "log") as server:
        command = request.replace("http://127.0.0.1:8000", server.url)
        reply = json.loads(subprocess.run(["bash", "-c", command], capture_output=True, check=True).stdout)
    variables = run_snippet(final)
    assert reply["usage"]["prompt_tokens"] == variables["inputs"]["input_ids"].shape[1]
    assert reply["usage"]["total_tokens"] == variables["output"].shape[1]
    text = reply["choices"][0]["message"]["content"]
    assert variables["tokenizer"].decode(variables["tokenizer"].encode(text), skip_special_tokens=True).strip() == (
        variables["answer"].strip()
    )


@pytest.mark.exhaustive
def test_a_checkpoint_from_before_lineages_gets_a_card_without_a_prompt(format_1, tmp_path):
    adapter = export_to(tmp_path / "adapter", format_1 / "lora", "export.adapter=true")
    assert "The training prompt is not recorded" in read_card(adapter)
    assert "path/to/fsdp_model" in read_card(adapter)
    model = run_snippet(adapter, base_path=str(format_1 / "fsdp_model"))["model"]
    merged = oracle.load(format_1 / "lora/global_step_2/actor/huggingface")
    torch.testing.assert_close(*(oracle.logits(each, [1, 5], [6, 7]) for each in (model, merged)), atol=1e-4, rtol=0)
    with pytest.raises(UserError, match=r"has no lineage\.json, and no checkpoint beside it has the same model"):
        export_to(tmp_path / "out", format_1 / "fsdp_model")
