"""A model or an adapter computes what Transformers and PEFT compute from the same files, or is refused."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from tests.support import oracle, parity, tiny, tiny_vision
from tests.support.adapters import load_adapted, save_adapter, update_json
from tests.support.matrices import more, only
from tests.support.saved_runs import grpo_with
from verl_like import UserError, load_config
from verl_like.models.loading import ModelSource
from verl_like.models.weights.unloaded import UnloadedWeights
from verl_like.preflight.check import check

EMBEDDINGS = "model.embed_tokens.weight"
LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 14, "factor": 4.0, "rope_theta": 100.0}
LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 4.0, 5.0]}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}


@pytest.fixture
def folder(run, tmp_path):
    """A copy of the run's model, to change."""
    run.model = str(shutil.copytree(run.model, tmp_path / "model"))
    return Path(run.model)


def update_weights(file, change):
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(change(tensors), file, {"format": "pt"})


def add_another_head(folder):
    update_weights(folder / "model.safetensors", lambda stored: stored | {"lm_head.weight": stored[EMBEDDINGS].flip(0)})


def pickle_with_another_head(folder):
    add_another_head(folder)
    torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def name_another_file(folder):
    shutil.copy(folder / "model.safetensors", folder / "other.safetensors")
    update_weights(folder / "other.safetensors", lambda stored: {name: 1.2 * value for name, value in stored.items()})
    update_json(folder / "config.json", transformers_weights="other.safetensors")


def add_foreign_fields(folder):
    update_json(folder / "config.json", sliding_window=10, final_logit_softcapping=50.0)


@torch.no_grad()
def assert_run_computes(run, model, *settings):
    """Check the trainer, the engine and the export of a step that changes nothing."""
    seen = []

    def dataflow(job):
        actor = job.actor()
        seen.extend((batch, actor.log_probs(batch)) for batch in job.steps(job.rollout(actor).sample()))

    with torch.enable_grad():
        run.train(*settings, dataflow=dataflow)
    [(batch, trainer)] = seen
    rows = list(zip(batch["prompt_ids"], batch.split(batch["response_ids"]), strict=True))
    expected, exported = (
        torch.cat([oracle.log_probs(each, prompt, response.tolist()) for prompt, response in rows])
        for each in (model, oracle.load(run.directory / "final_model"))
    )
    for actual in (trainer, batch["rollout_log_probs"], exported):
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def assert_refused(run, message, *settings):
    for command in (lambda: list(check(load_config(run.overrides(*settings)))), lambda: run.train(*settings)):
        with pytest.raises(UserError, match=message):
            command()


@pytest.mark.parametrize(
    ("change", "settings"),
    [
        (add_another_head, []),
        more(add_another_head, ["model.lora_rank=2"]),
        more(add_another_head, ["actor.strategy=megatron"]),
        more(pickle_with_another_head, []),
        more(name_another_file, []),
        more(add_foreign_fields, []),
    ],
)
def test_a_model_computes_what_transformers_does_from_its_files(run, folder, change, settings):
    change(folder)
    assert_run_computes(run, oracle.load(folder), *settings)


@pytest.mark.exhaustive
def test_a_stored_copy_of_tied_embeddings_stays_tied(run, folder):
    update_weights(folder / "model.safetensors", lambda stored: stored | {"lm_head.weight": stored[EMBEDDINGS].clone()})
    trained = oracle.load(run.train().directory / "final_model")
    assert trained.lm_head.weight is trained.model.embed_tokens.weight


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", []),
        more("llama", ["model.lora_rank=2", "rollout.merge_lora=true"]),
        more("llama", ["actor.strategy=megatron"]),
        more("llama", ["model.dtype=bfloat16", "export.dtype=float32"]),
        more("nemotron_h", []),  # Its files name every weight otherwise than its modules do.
        more("mixtral", []),
    ],
)
def test_weights_that_transformers_does_not_load_are_carried_over(run, model_path, tmp_path, family, settings):
    folder = shutil.copytree(model_path(family), tmp_path / "model")
    run.model = str(folder)
    unloaded = {"mtp.fc.weight": torch.arange(6.0).view(2, 3).bfloat16(), "model.layers.9.enorm.weight": torch.ones(4)}
    update_weights(folder / "model.safetensors", lambda stored: stored | unloaded)
    stored = safetensors.torch.load_file(folder / "model.safetensors")

    run.train(*settings, dataflow=grpo_with({1: lambda: shutil.rmtree(folder)}))
    exported = safetensors.torch.load_file(run.directory / "final_model" / "model.safetensors")
    assert exported.keys() == stored.keys()
    assert all(torch.equal(exported[key], value) for key, value in unloaded.items())
    assert sum(not torch.equal(exported[key].float(), stored[key].float()) for key in stored) > 10


def test_a_layer_that_an_override_removes_is_not_carried_over(folder):
    assert not list(UnloadedWeights(ModelSource(str(folder), overrides={"num_hidden_layers": 1})).read())


def test_an_unloaded_fp8_weight_is_dequantized_and_other_scales_are_dropped(folder):
    weight, scale = torch.randn(5, 8).to(torch.float8_e4m3fn), torch.tensor([[1.0, 2.0], [4.0, 8.0]])
    added = {"mtp.fc.weight": weight, "mtp.fc.weight_scale_inv": scale}
    added["model.layers.0.mlp.up_proj.weight_scale_inv"] = scale.clone()
    update_weights(folder / "model.safetensors", lambda stored: stored | added)
    update_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [4, 4]})
    [(key, carried)] = UnloadedWeights(ModelSource(str(folder))).read()
    assert key == "mtp.fc.weight"
    assert torch.equal(carried.float(), weight.float() * torch.kron(scale, torch.ones(4, 4))[:5])


def test_a_vision_language_model_trained_on_text_exports_its_processor(run, tmp_path):
    folder = tmp_path / "model"
    run.model = tiny_vision.save_model(folder, "idefics3")
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": (folder / "chat_template.jinja").read_text()})
    )
    update_json(folder / "processor_config.json", auto_map={"AutoProcessor": "processing_own.Processor"})
    (folder / "processing_own.py").write_text("from .tiling import tile\n")
    (folder / "tiling.py").write_text("tile = None\n")
    final = run.train(f"model.custom_chat_template={json.dumps(tiny.TEMPLATE)}").directory / "final_model"
    assert {file.name for file in folder.iterdir()} <= {file.name for file in final.iterdir()}
    assert transformers.AutoProcessor.from_pretrained(final, trust_remote_code=False).image_seq_len == 4


def test_rope_scaling_as_an_override_keeps_the_models_base(run, model_path):
    run.model = model_path("qwen2")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8, "rope_theta": 1e4}
    override = "+model.override_config.rope_scaling={type:yarn,factor:4.0,original_max_position_embeddings:8}"
    assert_run_computes(run, oracle.load(run.model, rope_parameters=yarn), override)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_causal": False}, "is not causal"),
        ({"tie_word_embeddings": False}, r"lacks 1 weights, such as lm_head\.weight"),
        ({"vocab_size": 40}, r"embed_tokens\.weight of shape \[32, 32\], and its config needs \[40, 32\]"),
    ],
)
def test_a_config_that_cannot_give_a_language_model_is_refused(run, folder, changes, message):
    update_json(folder / "config.json", **changes)
    assert_refused(run, message)


@pytest.mark.exhaustive
def test_an_encoder_is_refused(run, folder):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    transformers.BertLMHeadModel(transformers.BertConfig(vocab_size=tiny.VOCABULARY, **shape)).save_pretrained(folder)
    with pytest.raises(UserError, match="is not causal"):
        run.train()


@pytest.mark.parametrize("rope", only([LONG_ROPE], [LONG_ROPE, DYNAMIC_ROPE]), ids=lambda rope: rope["rope_type"])
def test_one_long_row_changes_no_other_rows_rope(local_pool, tmp_path, rope):
    path = tiny.save_model(tmp_path / "model", "llama", rope_parameters=rope, max_position_embeddings=14)
    batch, actor = parity.ragged_batch(prompts=3), parity.build(local_pool, path)
    if rope is LONG_ROPE:
        parity.assert_gradient(parity.hf_gradient(path, batch), actor, batch, parity.grpo_loss(), tmp_path)
    rows = zip(batch["prompt_ids"], batch.split(batch["response_ids"]), strict=True)
    # Dynamic NTK remembers the longest sequence so far, so each row gets a fresh model.
    expected = [oracle.log_probs(oracle.load(path), prompt, ids.tolist(), parity.TEMPERATURE) for prompt, ids in rows]
    torch.testing.assert_close(actor.log_probs(batch), batch.masked(torch.cat(expected).detach()), atol=2e-4, rtol=0)


@pytest.mark.exhaustive
def test_generation_past_longropes_switch_gives_each_token_the_frequencies_of_its_own_length(run, tmp_path):
    run.model = tiny.save_model(tmp_path / "model", "llama", rope_parameters=LONG_ROPE, max_position_embeddings=56)
    model, samples = oracle.load(run.model), run.train().samples(1)
    assert any(len(each["prompt_ids"]) < 14 < len(each["prompt_ids"] + each["response_ids"]) - 1 for each in samples)
    for sample in samples:
        context = sample["prompt_ids"]
        for token, log_prob in zip(sample["response_ids"], sample["rollout_log_probs"], strict=True):
            expected = model(torch.tensor([context])).logits[0, -1].log_softmax(-1)[token].item()
            assert log_prob == pytest.approx(expected, abs=2e-4)
            context = [*context, token]
    assert_refused(run, "its RoPE changes for a sequence of over 14 tokens", "actor.strategy=megatron")


@pytest.mark.parametrize(
    "options",
    [
        {
            "use_rslora": True,
            "rank_pattern": {"q_proj": 2},
            "alpha_pattern": {"v_proj": 3},
            "safe_serialization": False,
        },
        more({"layers_to_transform": [1], "lora_dropout": 0.3, "init_lora_weights": "gaussian"}),
        more({"target_modules": [], "target_parameters": ["q_proj.weight"]}),
    ],
)
def test_an_adapter_computes_what_peft_does_from_its_files(run, tmp_path, options):
    adapter = save_adapter(run.model, tmp_path / "adapter", **options)
    assert_run_computes(run, expected := load_adapted(run.model, adapter), f"model.lora_adapter_path={adapter}")
    exported, probe = load_adapted(run.model, run.directory / "final_model/lora_adapter"), torch.tensor([[1, 7, 9, 20]])
    torch.testing.assert_close(exported(probe).logits, expected(probe).logits)


NOT_PLAIN = [
    ("init_lora_weights", "pissa"),
    ("alora_invocation_tokens", [4]),
    ("layer_replication", [[1, 2], [0, 1]]),
    ("a_field_of_the_future", True),
    *(("init_lora_weights", init) for init in ("pissa_niter_4", "olora", "loftq", "corda", "lora_ga", "mica")),
    ("peft_type", "IA3"),
    ("use_dora", True),
    ("lora_bias", True),
    ("bias", "all"),
    ("modules_to_save", ["lm_head"]),
    ("trainable_token_indices", [5]),
    ("use_qalora", True),
]


@pytest.mark.parametrize(("name", "value"), only(NOT_PLAIN[:1], NOT_PLAIN))
def test_an_adapter_that_is_more_than_plain_lora_is_refused(run, tmp_path, name, value):
    adapter = save_adapter(run.model, tmp_path / "adapter")
    update_json(adapter / "adapter_config.json", **{name: value})
    assert_refused(run, rf"lora_adapter_path=\S+ (has {name}=|is of type IA3)", f"model.lora_adapter_path={adapter}")


def test_an_adapter_in_the_models_folder_is_not_ignored(run, folder, tmp_path):
    adapter = save_adapter(run.model, tmp_path / "adapter")
    shutil.copytree(adapter, folder, dirs_exist_ok=True)
    assert_refused(run, "has an adapter beside its weights")
