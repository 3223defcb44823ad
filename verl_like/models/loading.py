"""Opening a Hugging Face model, its config and its tokenizer, with errors that name the key."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers.utils import cached_file

from verl_like.errors import ConfigError
from verl_like.models.vision.processor import ImageProcessor, ImageSettings, has_vision

# `score` is a sequence classifier's own. `reward` gives a value for each token, and is saved as such a classifier.
Head = Literal["lm", "value", "reward", "score"]

VALUE_HEADS = ("value", "reward")
NEW_HEADS = ("score.", "classifier.")
_QUANTIZATION = "quantization_config"
# The quantization methods that Transformers can undo as it loads, on any device.
_DEQUANTIZABLE = ("fp8", "mxfp4", "compressed-tensors")
_LOADERS = {"lm": "CausalLM", "value": "TokenClassification"}


@dataclass(frozen=True)
class ModelSource:
    path: str
    key: str = "model.path"
    trust_remote_code: bool = False
    overrides: dict[str, Any] = field(default_factory=dict, hash=False)  # Of its config.
    images: ImageSettings | None = None  # If the run may show it any.
    revision: str | None = None  # On the Hub.
    output: str | None = None  # Of a reward model with several, the one to read.

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"trust_remote_code": self.trust_remote_code, "revision": self.revision}

    def file(self, name: str, is_needed: bool = True) -> Any:
        """Its path on this disk, downloaded if need be. None if the model has no such file."""
        return cached_file(self.path, name, revision=self.revision, _raise_exceptions_for_missing_entries=is_needed)

    def commit(self) -> str | None:
        """Of a model on the Hub."""
        with self.reading("config"):
            return None if Path(self.path).exists() else Path(self.file("config.json")).parent.name

    def config(self) -> Any:
        with self.reading("config"):
            config, unused = transformers.AutoConfig.from_pretrained(
                self.path, return_unused_kwargs=True, **self.hub_options, **self.overrides
            )
        if unknown := unused.keys() & self.overrides.keys():
            raise ConfigError(f"model.override_config.{min(unknown)} is not in the config of {self.path}. Remove it.")
        return config

    def max_positions(self) -> int | None:
        """The longest sequence that its config allows, if it has a limit."""
        limit = getattr(self.config().get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    def quantization(self) -> dict[str, Any] | None:
        """The config's `quantization_config`, if its files are quantized."""
        return next(filter(None, (vars(part).get(_QUANTIZATION) for part in _parts(self.config()))), None)

    def check_quantization(self) -> None:
        if (settings := self.quantization()) and (method := settings.get("quant_method")) not in _DEQUANTIZABLE:
            raise ConfigError(
                f"{self.key}={self.path} is quantized by {method or 'an unnamed method'}, and only "
                f"{', '.join(_DEQUANTIZABLE)} can be read back as floats. Name the model that it was made from."
            )

    def tokenizer(self, chat_template: str | None = None) -> Any:
        with self.reading("tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.path, **self.hub_options)
        if not tokenizer.encode("a 1", add_special_tokens=False):
            raise ConfigError(f"{self.key}={self.path} has no tokenizer files. Save the tokenizer beside the model.")
        if chat_template is not None:
            tokenizer.chat_template = chat_template if "{" in chat_template else _read_template(chat_template)
        return tokenizer

    def image_processor(self) -> ImageProcessor | None:
        if not self.images:
            return None
        config = self.config()
        with self.reading("image processor"), quiet_transformers():
            return ImageProcessor(self.path, self.hub_options, config, self.images)

    def stop_ids(self, tokenizer: Any) -> set[int]:
        """Every id that the config, the generation config or the tokenizer calls an end."""
        sources = [tokenizer, self.config().get_text_config()]
        with suppress(OSError):
            sources.append(transformers.GenerationConfig.from_pretrained(self.path, revision=self.revision))
        ends = [getattr(source, "eos_token_id", None) for source in sources]
        return {token for end in ends for token in (end if isinstance(end, list) else [end]) if token is not None}

    def skeleton(self, head: Head = "lm") -> Any:
        """The model with shapes and no weights.

        It is in eval mode for good: dropout would make the gradient depend on how a batch is split.
        """
        config = self.config()
        if head in VALUE_HEADS:
            config.num_labels = 1
        if head == "reward" and config.get_text_config().pad_token_id is None:  # Transformers needs it to batch.
            tokenizer = self.tokenizer()
            config.get_text_config().pad_token_id = (
                tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
            )
        drop_quantization(config)
        with self.reading("config"), quiet_transformers(), torch.device("meta"):
            model = _loader(config, head).from_config(
                config, dtype=torch.float32, trust_remote_code=self.trust_remote_code
            )
            _give_value_head(model, head)
        if head == "reward" and not hasattr(model, "score"):
            raise ConfigError(f"{self.key}={self.path} is an encoder. A reward model is trained from a decoder.")
        if model.can_generate():
            with suppress(OSError):
                model.generation_config = transformers.GenerationConfig.from_pretrained(
                    self.path, revision=self.revision
                )
        return model.eval()

    def load(self, head: Head) -> tuple[Any, set[str]]:
        """The model, in float32 on the host, and the names of its new head's weights, if it needed one."""
        self.check_quantization()
        config = self.config()
        if head in VALUE_HEADS:
            config.num_labels = 1
        if quantization := self.quantization():  # Unasked, Transformers dequantizes only where it has no kernel.
            config.quantization_config = quantization | {"dequantize": True}
        with self.reading("weights"), quiet_transformers():
            model, report = _loader(config, head).from_pretrained(
                self.path,
                config=config,
                dtype=torch.float32,
                **self.hub_options,
                output_loading_info=True,
                use_kernels=False,  # Or a GPU run would fetch code from the Hub, chosen for inference.
            )
        new_head = NEW_HEADS if head in VALUE_HEADS else ()
        if missing := sorted(name for name in report["missing_keys"] if not name.startswith(new_head)):
            raise ConfigError(f"{self.key}={self.path} lacks {len(missing)} weights, such as {missing[0]}.")
        narrow = [name for name, each in model.named_parameters() if not each.is_floating_point() or each.itemsize < 2]
        if unscaled := narrow or sorted(name for name in report["unexpected_keys"] if "weight_scale" in name):
            raise ConfigError(self.lacks_scales(unscaled[0]))
        return model.eval(), set(report["missing_keys"]) | _give_value_head(model, head)

    def lacks_scales(self, name: str) -> str:
        """The error for a weight whose numbers mean nothing without their scales."""
        return (
            f"{self.key}={self.path} is quantized ({name} shows it), and its config does not say how to undo that. "
            "Convert the model to bfloat16, or name the one that it was made from."
        )

    @contextmanager
    def reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each file format and the Hub raise their own types.
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
            raise ConfigError(
                f"{self.key}={self.path}: cannot load its {part}. "
                f"Give a directory that save_pretrained wrote, or a model's name on the Hub. ({cause})"
            ) from error


def _parts(config: Any) -> tuple[Any, Any]:
    return config, config.get_text_config()


def drop_quantization(config: Any) -> None:
    """What is trained, exported or sent to an engine is never quantized."""
    for part in _parts(config):
        vars(part).pop(_QUANTIZATION, None)


def _loader(config: Any, head: Head) -> Any:
    if head in _LOADERS and has_vision(config) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return getattr(transformers, f"AutoModelFor{_LOADERS.get(head, 'SequenceClassification')}")


def _give_value_head(model: Any, head: Head) -> set[str]:
    """Vision-language models have no class with one. Returns the names of the weights that are new."""
    if head != "value" or not model.can_generate():
        return set()
    model.score = torch.nn.Linear(model.config.get_text_config().hidden_size, 1)
    model.set_output_embeddings(torch.nn.Identity())
    model.all_tied_weights_keys = {}
    return {"score.weight", "score.bias"}


def cache_values_per_token(config: Any, ranks: int = 1) -> int:
    """Numbers in an engine's cache for one token, on one of a replica's ranks."""
    if latent := getattr(config, "kv_lora_rank", None):
        return config.num_hidden_layers * (latent + config.qk_rope_head_dim)
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return (
        2 * config.num_hidden_layers * max((getattr(config, "num_key_value_heads", None) or heads) // ranks, 1) * size
    )


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Every worker would print its own progress bar and load report."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _read_template(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"model.custom_chat_template={path} is neither a template nor a file: {error}") from None
