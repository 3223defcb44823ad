"""Vision-language models: in data, generation, training, tool replies and reward functions."""

import io
import subprocess
import sys
from functools import cache

import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor  # At the top, 5.17's needs torchvision.

from tests.support import engines, oracle, tiny_vision
from tests.support.matrices import more
from tests.support.runs import KEEP_GRADIENT, ROOT, row
from tests.support.scripted import call, tools
from tests.support.tiny_vision import png
from verl_like.chat.images import find_image_keys
from verl_like.cli import main
from verl_like.data.images import picture
from verl_like.data.rows import read_rows
from verl_like.errors import DataError
from verl_like.models.loading import ModelSource
from verl_like.models.vision import embeddings
from verl_like.models.vision.embeddings import VisionEmbedder
from verl_like.models.vision.processor import ImageSettings
from verl_like.models.wrapper import HFModelWrapper
from verl_like.rewards import compute_score

TWO_WORKERS = "trainer.launcher=ray trainer.n_gpus_per_node=2"
CALLS = tuple(call("draw", shade=shade) for shade in range(0, 240, 30))


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    @cache
    def build(family, **options):
        if family == "idefics3" and getattr(transformers.Idefics3ImageProcessorPil, "is_dummy", False):
            pytest.skip("this Transformers needs torchvision for Idefics3")
        return tiny_vision.save_model(tmp_path_factory.mktemp(family), family, **options)

    return build


def write_parquet(directory, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), directory / "images.parquet")
    return str(directory / "images.parquet")


def train_on_mixed_rows(run, directory, *more):
    """Rows with no image, one, the same text with another, and two of other shapes. An image token is a stop id."""
    (directory / "far.png").write_bytes(png(3, (28, 112)))
    one, other, tall = ({"bytes": png(*seed), "path": None} for seed in ([0], [1], [2, (84, 28)]))
    rows = [row("cat", images=[]), row("<image>what", images=[one]), row("<image>what", images=[other])]
    rows.append(row("is <image> or <image>", images=[tall, {"bytes": None, "path": "far.png"}]))
    config = transformers.AutoConfig.from_pretrained(run.model)
    stops = f"rollout.stop_token_ids={[config.image_token_id, *range(5, 12)]}"
    return run.train(
        f"data.train_files={write_parquet(directory, rows)}", stops, "rollout.temperature=1.3", *KEEP_GRADIENT, *more
    )


def assert_matches_transformers(run, frozen=False):
    model, terms = tiny_vision.load(run.model), []
    processor = AutoImageProcessor.from_pretrained(run.model)
    model.get_encoder("image").requires_grad_(not frozen)
    for sample in run.samples(1):
        mask = torch.tensor(sample["response_mask"], dtype=torch.bool)
        log_probs = tiny_vision.log_probs(model, processor, sample, run.directory / "samples", 1.3)
        torch.testing.assert_close(
            torch.tensor(sample["rollout_log_probs"]), log_probs.detach() * mask, atol=1e-3, rtol=0
        )
        terms.append(-(torch.tensor(sample["advantages"]) * log_probs)[mask])
    expected = oracle.gradient(model, oracle.aggregate(terms, "token-mean"))
    oracle.assert_same_gradient(oracle.saved_gradient(run.role(1), expected), expected)
    before, after = (
        dict(each.get_encoder("image").named_parameters())
        for each in (model, tiny_vision.load(run.role(1) / "huggingface"))
    )
    assert all(torch.equal(before[name], after[name]) for name in before) == frozen


@pytest.mark.contract
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2_5_vl", ""),
        ("qwen2_5_vl", "actor.freeze_vision_tower=true actor.ppo_max_token_len_per_gpu=20"),
        ("idefics3", "model.enable_gradient_checkpointing=true"),
        ("gemma3", ""),
        ("qwen3_vl", ""),
        more("qwen3_vl", "actor.freeze_vision_tower=true model.enable_gradient_checkpointing=true"),
        *(more(family, "") for family in ("qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "glm4v", "llava")),
        pytest.param(
            "qwen2_5_vl",
            f"{TWO_WORKERS} actor.ppo_max_token_len_per_gpu=30",
            marks=[pytest.mark.cluster, pytest.mark.exhaustive],
        ),
        *(
            pytest.param(
                family,
                f"{TWO_WORKERS} actor.context_parallel_size=2 actor.context_parallel_mode={mode}",
                marks=[pytest.mark.cluster, pytest.mark.exhaustive],
            )
            for family in ("qwen2_5_vl", "qwen3_vl")
            for mode in ("ulysses", "ring")
        ),
    ],
)
def test_rows_with_no_one_and_two_images_match_transformers(run, vision_model, tmp_path, caplog, family, settings):
    run.model = vision_model(family)
    train_on_mixed_rows(run, tmp_path, *settings.split())
    assert sorted({len(sample.get("images", ())) for sample in run.samples(1)}) == [0, 1, 2]
    assert ("padded batches" in caplog.text) == (family == "gemma3")
    assert_matches_transformers(run, frozen="freeze" in settings)
    assert not (run.directory / "images_in_use").exists()
    if not settings:  # The default budget splits no group.
        prompts = {sample["group"]: len(sample["prompt_ids"]) for sample in run.samples(1)}
        responses = sum(len(sample["response_ids"]) - 1 for sample in run.samples(1))
        assert (run.metrics[1]["actor/computed_tokens"] <= sum(prompts.values()) + responses) == (family != "gemma3")


@pytest.mark.parametrize(
    "case",
    [
        engines.case("hf", "qwen2_5_vl"),
        engines.case("vllm", "qwen2_5_vl", more=True),
        engines.case("sglang", "qwen2_5_vl", more=True),
    ],
)
def test_a_tools_images_are_seen_in_later_turns_and_by_the_reward(run, vision_model, tmp_path, case):
    engine, family = case
    run.model = vision_model(family, words=CALLS, wide=engine != "hf")
    train_on_mixed_rows(
        run,
        tmp_path,
        tools("draw"),
        "data.max_response_length=40",
        "custom_reward_function.name=looks",
        "rollout.top_k=12",  # Transformers cannot read an image token that a turn has sampled.
        *engines.settings(engine),
    )
    image = transformers.AutoConfig.from_pretrained(run.model).image_token_id
    assert sum(image in sample["response_ids"][:-1] for sample in run.samples(1)) > 2
    for sample in run.samples(1):
        sizes = [list(Image.open(run.directory / "samples" / name).size) for name in sample.get("images", ())]
        assert sample["sizes"] == sizes and sample["roles"].count("assistant") == sample["num_turns"]
    assert_matches_transformers(run)


@pytest.mark.exhaustive
def test_a_model_that_does_more_with_an_image_than_packing_would_is_not_packed(
    platform, vision_model, tmp_path, monkeypatch
):
    def find_reason(family):
        source = ModelSource(vision_model(family), images=ImageSettings(tmp_path))
        return HFModelWrapper(source, "lm", platform).packing_unsupported_reason

    assert "takes its own attention_mask" in find_reason("gemma3")
    with monkeypatch.context() as patch:
        patch.setattr(VisionEmbedder, "positions", lambda _, ids: torch.arange(len(ids)).expand(3, -1))
        assert "positions" in find_reason("qwen3_vl")
    monkeypatch.setattr(embeddings, "_DEEPSTACK_ARGUMENT", "unknown")
    assert "takes its own deepstack_visual_embeds" in find_reason("qwen3_vl")


def test_an_image_is_encoded_once_for_its_group_and_is_sent_as_token_ids(run, vision_model, tmp_path, monkeypatch):
    run.model = vision_model("idefics3")
    encoded, encode = [], VisionEmbedder._encode_image
    monkeypatch.setattr(
        VisionEmbedder, "_encode_image", lambda self, key: encoded.append((self, key)) or encode(self, key)
    )
    train_on_mixed_rows(run, tmp_path)
    assert len(encoded) == len(set(encoded)) == 2 * (4 + 1)  # By the engine and by the actor, each after its probe.
    assert find_image_keys([7, (seen := picture(png(0))).token_id(0), seen.token_id(1)]) == [seen.key]


def test_ppo_with_a_reference_resumes_and_exports_a_processor(run, vision_model, tmp_path):
    run.model, settings = vision_model("idefics3"), ["algorithm=ppo", "actor.use_kl_loss=true", "critic.optim.lr=1e-2"]
    train_on_mixed_rows(run, tmp_path, *settings)
    train_on_mixed_rows(run, tmp_path, *settings, "trainer.total_training_steps=2")
    assert (
        run.metrics[2]["critic/values/max"] > run.metrics[2]["critic/values/min"]
        and run.metrics[2]["actor/kl_loss"] > 0
    )
    assert transformers.AutoProcessor.from_pretrained(run.role(2) / "huggingface").image_seq_len == 4
    critic, info = transformers.AutoModelForTokenClassification.from_pretrained(
        run.directory / "final_critic", trust_remote_code=True, output_loading_info=True
    )
    assert critic.score.weight.any() and not info["missing_keys"] and not info["unexpected_keys"]


def test_sft_sees_the_images_of_a_prompt_and_of_a_tools_reply(run, vision_model, tmp_path):
    run.model, roles = vision_model("qwen2_5_vl"), ("user", "assistant", "tool", "assistant")
    rows = [
        {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)], "images": images}
        for texts, images in (
            (["<image>what", "look", "<image>", "a cat"], [png(0), png(1, (84, 28))]),
            (["say", "yes"], []),
        )
    ]
    run.train(
        "algorithm=sft", f"data.train_files={write_parquet(tmp_path, rows)}", "data.train_batch_size=2", *KEEP_GRADIENT
    )
    model, processor = tiny_vision.load(run.model), AutoImageProcessor.from_pretrained(run.model)
    tokenizer, terms, trained = transformers.AutoTokenizer.from_pretrained(run.model), [], set()
    for sample in run.samples(1):
        mask = torch.tensor(sample["response_mask"], dtype=torch.bool)
        terms.append(-tiny_vision.log_probs(model, processor, sample, run.directory / "samples", 1)[mask])
        trained.add(tokenizer.decode(torch.tensor(sample["response_ids"])[mask]))
    assert trained == {"look</s>a cat</s>", "yes</s>"}
    expected = oracle.gradient(model, oracle.aggregate(terms, "token-mean"))
    oracle.assert_same_gradient(oracle.saved_gradient(run.role(1), expected), expected)


def encode_image(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("text", "image", "message"),
    [
        ("<image>", lambda: png(0)[:200], r"images\[0\]: it is damaged or cut off"),
        ("<image>", lambda: b"<html>", "it is not an image"),
        ("<image>", lambda: encode_image(Image.new("1", (9000, 9000))), "more than 64 megapixels"),
        ("<image>", lambda: "absent.png", r"there is no file .*absent\.png"),
        ("<image>", lambda: "http://127.0.0.1:9/a.png", "is not fetched"),
        ("<image><image>", lambda: png(0), "its prompt has <image> 2 times, and images holds 1"),
    ],
)
def test_a_bad_image_names_its_row(tmp_path, text, image, message):
    with pytest.raises(DataError, match=rf"images\.parquet, row 1 .*{message}"):
        read_rows([write_parquet(tmp_path, [row("a", images=[]), row(text, images=[image()])])])


def test_an_image_is_read_as_a_viewer_shows_it():
    (turned := Image.Exif())[0x0112] = 6
    assert picture(encode_image(Image.new("CMYK", (8, 4)), "JPEG", exif=turned)).size == (4, 8)
    assert picture(Image.new("RGBA", (2, 2))).open().getpixel((0, 0)) == (255, 255, 255)


def test_images_count_in_a_prompts_length_and_need_a_model_that_sees(run, vision_model, tmp_path, capsys):
    data = f"data.train_files={write_parquet(tmp_path, [row('<image>what', images=[png(0)])] * 4)}"
    short = [f"model.path={vision_model('qwen2_5_vl')}", "data.max_prompt_length=12", "data.truncation=left"]
    for settings, message in (([], "not a vision-language model"), (short, "has 14 tokens")):
        with pytest.raises(SystemExit):
            main(arguments=run.overrides(data, *settings))
        assert message in (printed := capsys.readouterr().err) and "row 0" in printed


def test_geometry3k_is_prepared_with_its_images(tmp_path):
    source = write_parquet(
        tmp_path, [{"images": [{"bytes": png(0), "path": "0.png"}], "problem": "<image>Find x.", "answer": "3"}]
    )
    script = ROOT / "examples/data_preprocess/geometry3k.py"
    subprocess.run([sys.executable, script, "--source", source, "--output", tmp_path / "out"], check=True)
    [read] = read_rows([str(tmp_path / "out/train.parquet")])
    assert read.images == [picture(png(0))] and read.question.startswith("<image>Find x.")
    assert [compute_score(read.data_source, rf"\boxed{{{x}}}", read.ground_truth) for x in ("6/2", 4)] == [1, 0]


@pytest.mark.parametrize(
    ("kind", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "f4", 1), ("TIFF", "i4", 65535)],
)
def test_a_grey_of_more_than_8_bits_is_rescaled(kind, dtype, white):
    ramp = np.arange(256).reshape(16, 16)
    (image := Image.fromarray((ramp * white / 255).astype(dtype))).save(file := io.BytesIO(), kind)
    for given in (file.getvalue(), image):
        assert np.array_equal(np.asarray(picture(given).open()), np.stack([ramp] * 3, -1))
