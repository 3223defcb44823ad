"""Tiny random vision-language models, and plain Transformers run on what a run dumped."""

import io
import json

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support import tiny

# What the chat template writes for an image, then the image token, then the family's other special tokens.
_QWEN_TOKENS = "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"
_QWEN_3 = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
IMAGE_TOKENS = {
    **dict.fromkeys(("qwen2_5_vl", *_QWEN_3), ("<|vision_start|><|image_pad|><|vision_end|>", *_QWEN_TOKENS)),
    "glm4v": (
        "<|begin_of_image|><|image|><|end_of_image|>",
        *("<|image|>", "<|begin_of_image|>", "<|end_of_image|>"),
        *("<|video|>", "<|begin_of_video|>", "<|end_of_video|>"),
    ),
    "llava": ("<image>", "<image>"),
    "idefics3": ("<image>", "<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"),
    "gemma3": ("<start_of_image>", "<image_soft_token>", "<start_of_image>", "<end_of_image>"),
}
TEMPLATE = (
    "<s>{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }}{% for part in m.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<bot>{% endif %}"
)
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.2}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}


def png(seed, size=(56, 56)):
    """Return a PNG of noise, of this height and width."""
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)).save(
        buffer := io.BytesIO(), "PNG"
    )
    return buffer.getvalue()


def save_model(path, family, words=(), wide=False):
    """Save a model with its processor. Each of `words` is one more token, and `wide` makes the hidden size 128."""
    placeholder, *special = IMAGE_TOKENS[family]
    tokenizer = tiny.tokenizer(TEMPLATE.replace("PLACEHOLDER", placeholder))
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(list(words))
    image, *others = tokenizer.convert_tokens_to_ids(special)
    size = 128 if wide else 32
    text = {"vocab_size": len(tokenizer), "hidden_size": size, "intermediate_size": 48, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08 if wide else 0.2}
    text |= {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": None}
    if family == "qwen2_5_vl":
        text["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": 50.0,
            "mrope_section": [size // 16, size // 32, size // 32],
        }
        tower = _TOWER | {
            "depth": 2,
            "num_heads": 1,
            "out_hidden_size": size,
            "fullatt_block_indexes": [1],
            "window_size": 56,
        }
        more = dict(zip(("vision_start_token_id", "vision_end_token_id", "video_token_id"), others, strict=True))
        images = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 28 * 28, "max_pixels": 112 * 112}
        processor = {"processor_class": "Qwen2_5_VLProcessor"}
    elif family in _QWEN_3:
        text |= {"head_dim": 16, "num_hidden_layers": 3}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 2]}
        tower = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": size, "patch_size": 14}
        tower["num_position_embeddings"] = 16
        if family.startswith("qwen3_5"):
            text |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
            text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
            text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
            text["rope_parameters"] |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
        else:
            tower["deepstack_visual_indexes"] = [0, 1]
        if family.endswith("moe"):
            text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
            text |= {"shared_expert_intermediate_size": 16} if family == "qwen3_5_moe" else {}
        more = dict(zip(("vision_start_token_id", "vision_end_token_id", "video_token_id"), others, strict=True))
        images = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 28 * 28, "max_pixels": 112 * 112}
        processor = {"processor_class": "Qwen3VLProcessor"}
    elif family == "glm4v":
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 50.0}
        text["rope_parameters"]["mrope_section"] = [size // 16, size // 32, size // 32]
        tower = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": size, "image_size": 56}
        names = "image_start", "image_end", "video", "video_start", "video_end"
        more = {f"{name}_token_id": token for name, token in zip(names, others, strict=True)}
        images = {"image_processor_type": "Glm4vImageProcessor"}
        images["size"] = {"shortest_edge": 28 * 28, "longest_edge": 2 * 112 * 112}
        processor = {"processor_class": "Glm4vProcessor"}
    elif family == "llava":
        text["model_type"], tower = "llama", _SIGLIP | {"model_type": "clip_vision_model"}
        more = {"image_seq_length": 16}
        images = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 32}, "crop_size": 32}
        processor = {"processor_class": "LlavaProcessor", "patch_size": 8, "num_additional_image_tokens": 1}
        processor["vision_feature_select_strategy"] = "default"
    elif family == "idefics3":
        text["model_type"], tower, more = "llama", _SIGLIP, {"scale_factor": 2, "pad_token_id": 0}
        images = {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 32},
        }
        processor = {"processor_class": "Idefics3Processor", "image_seq_len": 4}
    else:
        text["head_dim"], tower, more = 8, _SIGLIP, {"mm_tokens_per_image": 4}
        images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}}
        processor = {"processor_class": "Gemma3Processor", "image_seq_length": 4}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=tower, image_token_id=image, **more
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for value in model.parameters():
            value.add_(torch.randn_like(value), alpha=0.05)
        model.lm_head.weight[image] = 0  # It is then never among the likeliest.
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    if family == "gemma3":
        saved = json.loads((path / "tokenizer_config.json").read_text())
        saved["extra_special_tokens"] = dict(zip(("image_token", "boi_token", "eoi_token"), special, strict=True))
        (path / "tokenizer_config.json").write_text(json.dumps(saved))
    (path / "preprocessor_config.json").write_text(json.dumps(images | processor))
    (path / "processor_config.json").write_text(json.dumps(processor))
    return str(path)


def load(path):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager", use_kernels=False
    ).eval()


def log_probs(model, processor, sample, directory, temperature):
    """Return the response log-probs of a dumped sample, whose images are in `directory`."""
    ids, start = torch.tensor([[*sample["prompt_ids"], *sample["response_ids"]]]), len(sample["prompt_ids"])
    inputs, targets, ids = {}, ids[0, start:, None], ids[:, :-1]
    if images := [Image.open(directory / name) for name in sample.get("images", ())]:
        inputs = dict(processor([images] if model.config.model_type == "idefics3" else images, return_tensors="pt"))
        inputs.pop("num_crops", None)
        if "image_grid_thw" in inputs or model.config.model_type == "gemma3":
            name = "mm_token_type_ids" if "image_grid_thw" in inputs else "token_type_ids"
            inputs[name] = (ids == model.config.image_token_id).long()
    model.model.rope_deltas = None
    logits = model(input_ids=ids, **inputs).logits[0, start - 1 :]
    return (logits / temperature).log_softmax(-1).gather(1, targets)[:, 0]
