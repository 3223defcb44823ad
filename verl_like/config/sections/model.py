"""The keys that say which model a role starts from, and its LoRA adapter."""

from dataclasses import dataclass
from typing import Any

from verl_like.config.keys import AUTO, key


@dataclass
class LoraSettings:
    """The LoRA keys, which every trained role's `model` section has."""

    lora_rank: int = key(0, "Train a LoRA adapter of this rank; 0 is full fine-tuning.", at_least=0)
    lora_alpha: float = key(16.0, "LoRA's alpha. The adapter's output is scaled by alpha / rank.", above=0)
    target_modules: Any = key("all-linear", "The modules that LoRA adapts: all-linear, a list of names, or a pattern.")
    exclude_modules: Any = key(None, "The modules that LoRA leaves out: a list of names, or a pattern.")
    lora_init: str = key(
        "kaiming",
        "How LoRA's A matrix is initialized: kaiming, as in PEFT, or Xavier normal.",
        choices=("kaiming", "xavier"),
    )
    lora_adapter_path: str | None = key(
        None, "A PEFT adapter to start from. Its own settings replace the other LoRA keys."
    )
    quantization: str | None = key(
        None, "QLoRA: hold the linear layers of the adapter's frozen base in this 4-bit format.", choices=("nf4",)
    )


def has_lora(keys: LoraSettings) -> bool:
    """Whether a role trains a LoRA adapter, new or loaded."""
    return bool(keys.lora_rank or keys.lora_adapter_path)


@dataclass
class ModelConfig(LoraSettings):
    """The `model` section: the Hugging Face model that the actor starts from."""

    path: str | None = key(None, "The Hugging Face model: its name on the Hub, or a directory.")
    revision: str | None = key(None, "The model's commit, tag or branch on the Hub; null is the latest.")
    dtype: str = key(
        AUTO,
        "The dtype of forward and backward passes, generation and exports. float16 trains with dynamic loss scaling.",
        choices=(AUTO, "bfloat16", "float16", "float32"),
    )
    enable_gradient_checkpointing: bool | str = key(
        AUTO, "Use activation recomputation (gradient checkpointing) to save memory.", choices=(AUTO, True, False)
    )
    custom_chat_template: str | None = key(None, "A Jinja chat template, or the path of one.")
    override_config: dict[str, Any] = key({}, "Entries that replace those of the model's config.json.")
    trust_remote_code: bool = key(False, "Allow the model repository's own Python code to run.")


@dataclass
class RoleModelConfig(LoraSettings):
    """The `model` section of a trained role other than the actor."""

    path: str | None = key(None, "The Hugging Face model that this role starts from; null is model.path.")
