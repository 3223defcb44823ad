"""Loads a Hugging Face model, its config and its tokenizer, with errors that name the config key at fault."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from transformers.utils import cached_file

from verl_like.config.roles import HeadType
from verl_like.errors import ConfigError
from verl_like.models.config_fields import get_declared
from verl_like.models.score_head import SEQUENCE_CLASSIFICATION, TOKEN_CLASSIFICATION, with_score_head
from verl_like.models.vision.processor import ImageProcessor, ImageSettings, has_vision
from verl_like.models.weights.score_head_code import has_own_class
from verl_like.parallel.dims import get_num_kv_heads

VALUE_HEAD_TYPES = ("value", "reward")
VALUE_HEAD_PREFIXES = ("score.", "classifier.")  # Of the weights that a language model's files lack.
_QUANTIZATION_CONFIG = "quantization_config"
# The quantization methods that Transformers can undo as it loads, on any device.
_DEQUANTIZABLE_METHODS = ("fp8", "mxfp4", "compressed-tensors")


@dataclass(frozen=True)
class ModelSource:
    """Where a model comes from, a local directory or a name on the Hub, and the options for loading it."""

    path: str
    key: str = "model.path"  # The config key that gave the path, for error messages.
    trust_remote_code: bool = False
    overrides: dict[str, Any] = field(default_factory=dict, hash=False)  # Changes to the model's config.
    images: ImageSettings | None = None  # Set if the run may show the model images.
    revision: str | None = None  # A branch, tag or commit on the Hub.
    output: str | None = None  # The label to read, for a reward model that has several.

    @property
    def hub_options(self) -> dict[str, Any]:
        """The arguments that every `from_pretrained` call takes."""
        return {"trust_remote_code": self.trust_remote_code, "revision": self.revision}

    def resolve_file(self, name: str) -> Any:
        """Return the local path of one of the model's files, downloading it if need be."""
        return cached_file(self.path, name, revision=self.revision)

    def commit(self) -> str | None:
        """Return the commit hash of a model on the Hub, or None for a local one."""
        with self.explain_errors("config"):
            return None if Path(self.path).exists() else Path(self.resolve_file("config.json")).parent.name

    def pinned(self) -> Self:
        """Return the source at its present commit, so that a later push to the Hub changes none of its files."""
        return replace(self, revision=self.commit())

    def config(self) -> Any:
        """Load a fresh copy of the model's config, with the overrides applied."""
        with self.explain_errors("config"):
            config, unused = transformers.AutoConfig.from_pretrained(
                self.path, return_unused_kwargs=True, **self.hub_options, **self.complete_overrides()
            )
        if unknown := unused.keys() & self.overrides.keys():
            raise ConfigError(f"model.override_config.{min(unknown)} is not in the config of {self.path}. Remove it.")
        return config

    def complete_overrides(self) -> dict[str, Any]:
        """Return the overrides, with the model's own RoPE base in any scaling that gives none.

        Transformers 5 keeps the base among the scaling's parameters, so replacing those would lose it.
        """
        overrides = dict(self.overrides)
        for name in overrides.keys() & {"rope_scaling", "rope_parameters"}:
            own = getattr(replace(self, overrides={}).config(), "rope_parameters", None) or {}
            kept = {key: own[key] for key in ("rope_theta", "partial_rotary_factor") if key in own}
            overrides[name] = kept | (overrides[name] or {})
        return overrides

    def max_positions(self) -> int | None:
        """Return the model's context length, or None if it has no limit."""
        limit = getattr(self.config().get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    def has_rope(self) -> bool:
        """Tell whether the model has rotary position embeddings, which still compute past its context length."""
        return bool(getattr(self.config().get_text_config(), "rope_parameters", None))

    def quantization(self) -> dict[str, Any] | None:
        """Return the config's `quantization_config`, if it has one."""
        for config in _with_text_config(self.config()):
            if quantization := vars(config).get(_QUANTIZATION_CONFIG):
                return quantization
        return None

    def check_quantization(self) -> None:
        """Raise ConfigError if the model is quantized by a method that cannot be dequantized."""
        quantization = self.quantization()
        if quantization and (method := quantization.get("quant_method")) not in _DEQUANTIZABLE_METHODS:
            raise ConfigError(
                f"{self.key}={self.path} is quantized by {method or 'an unnamed method'}, and only "
                f"{', '.join(_DEQUANTIZABLE_METHODS)} can be read back as floats. Name the model that it was made from."
            )

    def tokenizer(self, chat_template: str | None = None) -> Any:
        """Load the tokenizer. `chat_template`, a Jinja template or the path of one, replaces its own."""
        with self.explain_errors("tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.path, **self.hub_options)
        if not tokenizer.encode("a 1", add_special_tokens=False):
            raise ConfigError(f"{self.key}={self.path} has no tokenizer files. Save the tokenizer beside the model.")
        if chat_template is not None:
            tokenizer.chat_template = chat_template if "{" in chat_template else _read_template(chat_template)
        return tokenizer

    def image_processor(self) -> ImageProcessor | None:
        """Load the image processor, or return None if the run has no images."""
        if not self.images:
            return None
        config = self.config()
        with self.explain_errors("image processor"), quiet_transformers():
            return ImageProcessor(self.path, self.pinned().hub_options, config, self.images)

    def stop_ids(self, tokenizer: Any) -> set[int]:
        """Return every EOS token id that the tokenizer, the config or the generation config names."""
        sources = [tokenizer, self.config().get_text_config()]
        with suppress(OSError):
            sources.append(transformers.GenerationConfig.from_pretrained(self.path, revision=self.revision))
        token_ids: set[int | None] = set()
        for source in sources:
            eos = getattr(source, "eos_token_id", None)
            token_ids.update(eos if isinstance(eos, list) else [eos])
        return {token_id for token_id in token_ids if token_id is not None}

    def build_skeleton(self, head: HeadType = "lm") -> Any:
        """Build the model on the meta device, with shapes but no weights. The rest of the code calls it a skeleton.

        It stays in eval mode even in training: dropout would make the gradient depend on how a batch is split.
        """
        config = self._config_for_head(head)
        if head == "reward" and config.get_text_config().pad_token_id is None:  # Transformers needs one to batch.
            tokenizer = self.tokenizer()
            config.get_text_config().pad_token_id = (
                tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
            )
        drop_quantization(config)
        with self.explain_errors("config"), quiet_transformers(), torch.device("meta"):
            auto_class, task = _find_auto_class(config, head)
            model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=self.trust_remote_code)
            if task:
                model = with_score_head(model.__class__, task)(model.config)
        if head == "reward" and not hasattr(model, "score"):
            raise ConfigError(f"{self.key}={self.path} is an encoder. A reward model is trained from a decoder.")
        if model.can_generate():
            with suppress(OSError):
                model.generation_config = transformers.GenerationConfig.from_pretrained(
                    self.path, revision=self.revision
                )
        return model.eval()

    def load(self, head: HeadType) -> tuple[Any, set[str]]:
        """Load the whole model on the CPU in float32. Also return the names of newly initialized head weights."""
        self.check_quantization()
        config = self._config_for_head(head)
        if quantization := self.quantization():  # By default Transformers dequantizes only where it has no kernel.
            config.quantization_config = quantization | {"dequantize": True}
        auto_class, task = _find_auto_class(config, head)
        model_class = type(self.build_skeleton(head)) if task else auto_class
        with self.explain_errors("weights"), quiet_transformers():
            model, info = model_class.from_pretrained(
                self.path,
                config=config,
                dtype=torch.float32,
                **self.hub_options,
                output_loading_info=True,
                use_kernels=False,  # Otherwise a GPU run would fetch inference kernels from the Hub.
            )
        may_be_missing = VALUE_HEAD_PREFIXES if head in VALUE_HEAD_TYPES else ()
        if missing := sorted(name for name in info["missing_keys"] if not name.startswith(may_be_missing)):
            raise ConfigError(f"{self.key}={self.path} lacks {len(missing)} weights, such as {missing[0]}.")
        still_quantized = [
            name for name, weight in model.named_parameters() if not weight.is_floating_point() or weight.itemsize < 2
        ]
        unused_scales = sorted(name for name in info["unexpected_keys"] if "weight_scale" in name)
        if evidence := still_quantized or unused_scales:
            raise self.cannot_dequantize_error(evidence[0])
        return model.eval(), set(info["missing_keys"])

    def cannot_dequantize_error(self, name: str) -> ConfigError:
        """Return the error for a model whose tensor `name` shows a quantization that its config does not describe."""
        return ConfigError(
            f"{self.key}={self.path} is quantized ({name} shows it), and its config does not say how to undo that. "
            "Convert the model to bfloat16, or name the one that it was made from."
        )

    def not_causal_error(self, evidence: str) -> ConfigError:
        """Return the error for a model in which a token attends to later ones."""
        return ConfigError(
            f"{self.key}={self.path} is not causal ({evidence}), so a token would see those that it is to predict. "
            "Name a causal language model."
        )

    @contextmanager
    def explain_errors(self, part: str) -> Iterator[None]:
        """Turn any failure to load `part` of the model into a ConfigError that names the key and a remedy."""
        try:
            yield
        except Exception as error:  # Each file format and the Hub raise their own types.
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
            raise ConfigError(
                f"{self.key}={self.path}: cannot load its {part}. "
                f"Give a directory that save_pretrained wrote, or a model's name on the Hub. ({cause})"
            ) from error

    def _config_for_head(self, head: HeadType) -> Any:
        config = self.config()
        if head in VALUE_HEAD_TYPES:
            config.num_labels = 1
        if get_declared(config, "rescale_every"):  # RWKV would rescale weights in place at its first pass alone.
            config.rescale_every = 0
        return config


def drop_quantization(config: Any) -> None:
    """Remove `quantization_config` in place. What is trained, exported or sent to an engine is never quantized."""
    for part in _with_text_config(config):
        vars(part).pop(_QUANTIZATION_CONFIG, None)


def kv_cache_numel_per_token(config: Any, tp_size: int = 1, *, caches_latent: bool) -> int:
    """Return how many elements one token takes in the KV cache of one tensor-parallel rank.

    Under MLA, an engine that `caches_latent` holds one latent, whole on every rank. Another holds the expanded heads.
    """
    if getattr(config, "per_layer_attributes", None):  # As in Gemma 4, whose global layers have wider heads.
        return sum(_kv_cache_numel_of_layer(layer, tp_size, caches_latent) for layer in config.per_layer_config)
    return config.num_hidden_layers * _kv_cache_numel_of_layer(config, tp_size, caches_latent)


def _kv_cache_numel_of_layer(config: Any, tp_size: int, caches_latent: bool) -> int:
    if kv_lora_rank := getattr(config, "kv_lora_rank", None):
        if caches_latent:
            return kv_lora_rank + config.qk_rope_head_dim
        return config.num_attention_heads * (config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // getattr(config, "num_attention_heads", 1)
    return 2 * max(get_num_kv_heads(config) // tp_size, 1) * head_dim


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence Transformers' warnings and progress bars, which every worker would otherwise print."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _with_text_config(config: Any) -> tuple[Any, Any]:
    return config, config.get_text_config()


def _find_auto_class(config: Any, head: HeadType) -> tuple[Any, str | None]:
    """Return the `AutoModelFor...` class for this config and head, and the task of a `ScoreHead` that it must get."""
    takes_images = has_vision(config) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    lm_class = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
    if head == "lm":
        return lm_class, None
    task = TOKEN_CLASSIFICATION if head == "value" else SEQUENCE_CLASSIFICATION
    if (head == "value" and takes_images) or not has_own_class(config, task):
        return lm_class, task
    return getattr(transformers, f"AutoModelFor{task}"), None


def _read_template(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"model.custom_chat_template={path} is neither a template nor a file: {error}") from None
