"""PEFT chooses the layers that an adapter changes, and computes them."""

import copy
import importlib.util
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import safetensors
import torch
from transformers.utils import cached_file

from verl_like.config.schema import LoraKeys, has_lora
from verl_like.errors import ConfigError, cause_of
from verl_like.models.loading import NEW_HEADS, Head, ModelSource
from verl_like.models.lora.adapter import WEIGHTS_FILE, Adapter, Delta, stored_name
from verl_like.models.weights.names import is_adapter, saved_tensors, stacked_experts

_TASKS = {"lm": "CAUSAL_LM", "value": "TOKEN_CLS", "reward": "SEQ_CLS"}


def describe(source: ModelSource, head: Head, keys: LoraKeys, role: str, seed: int) -> Adapter | None:
    """The adapter that the keys ask for, if any. No weight is read."""
    section = "model" if role == "actor" else f"{role}.model"
    if not has_lora(keys):
        return None
    if not importlib.util.find_spec("peft"):
        raise ConfigError(f"{section}.lora_rank needs PEFT: pip install '.[lora]'")
    key = f"{section}.lora_adapter_path" if keys.lora_adapter_path else f"{section}.target_modules"
    model = source.skeleton(head)
    heads = [name for name, _ in model.named_parameters() if head != "lm" and name.startswith(NEW_HEADS)]
    try:
        start = cached_file(keys.lora_adapter_path, WEIGHTS_FILE) if keys.lora_adapter_path else None
        settings = _inject(model, _settings(keys, head)).to_dict()
        deltas = dict(_deltas(model))
        shapes = {name: tuple(t.shape) for name, t in saved_tensors(model).items() if is_adapter(name) or name in heads}
        if start:
            _check_file(start, shapes)
    except Exception as error:  # PEFT, the Hub and safetensors raise their own types.
        given = keys.lora_adapter_path or keys.target_modules
        raise ConfigError(f"{key}={given} does not fit {source.path}: {cause_of(error).splitlines()[0]}") from None
    settings = {name: sorted(value) if isinstance(value, set) else value for name, value in settings.items()}
    settings |= {"base_model_name_or_path": source.path, "inference_mode": True, "task_type": _TASKS[head]}
    settings["modules_to_save"] = sorted({name.partition(".")[0] for name in heads}) or None
    return Adapter(settings, deltas, shapes, seed, start, keys.lora_init)


def attach(model: Any, adapter: Adapter) -> None:
    """To a model with no weights yet. Only what the adapter trains keeps a gradient, and is float32."""
    from peft import LoraConfig

    _inject(model, LoraConfig.from_peft_type(**adapter.settings))
    model.requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name in adapter.shapes:
            parameter.data = parameter.data.float()
            parameter.requires_grad_()


@contextmanager
def switched_off(model: Any) -> Iterator[None]:
    """PEFT's own switch also clears requires_grad, from which FSDP works out its dtypes at the first pass."""
    layers = [module for module in model.modules() if hasattr(module, "lora_A")]
    try:
        for layer in layers:
            layer._disable_adapters = True
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def _settings(keys: LoraKeys, head: Head) -> Any:
    from peft import LoraConfig

    if keys.lora_adapter_path:
        settings = LoraConfig.from_pretrained(keys.lora_adapter_path)
        others = set(settings.modules_to_save or ()) - {name.rstrip(".") for name in NEW_HEADS}
        if others or settings.use_dora or settings.bias != "none" or settings.lora_bias:
            raise ValueError("it is more than plain LoRA. Merge it with PEFT, and start from the result.")
        return settings
    alpha, targets = keys.lora_alpha, keys.target_modules
    # PEFT reads any string as a pattern of the whole path, which a bare name never matches.
    if isinstance(targets, str) and re.fullmatch(r"\w+", targets):
        targets = [targets]
    settings = LoraConfig(
        r=keys.lora_rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        target_modules=targets,
        exclude_modules=keys.exclude_modules,
    )
    if targets == "all-linear" and head != "lm":
        excluded, heads = keys.exclude_modules or [], ["score", "classifier"]
        settings.exclude_modules = "|".join([excluded, *heads]) if isinstance(excluded, str) else {*excluded, *heads}
    return settings


def _inject(model: Any, settings: Any) -> Any:
    """Returns the settings as PEFT has resolved them."""
    from peft import inject_adapter_in_model

    settings = copy.deepcopy(settings)
    # A head is trained in place, and dropout would make the gradient depend on how a batch is split.
    settings.modules_to_save, settings.task_type = None, None
    settings.init_lora_weights, settings.lora_dropout = True, 0.0
    with warnings.catch_warnings(action="ignore"), torch.device("meta"):
        inject_adapter_in_model(settings, model.eval())
    return model.eval().peft_config["default"]


def _deltas(model: Any) -> Iterator[tuple[str, Delta]]:
    stacked, last = stacked_experts(model), model.get_output_embeddings()
    for path, layer in model.named_modules():
        if not hasattr(layer, "lora_A"):
            continue
        weight = getattr(layer.get_base_layer(), leaf := getattr(layer, "parameter_name", "weight"))
        is_head = layer is last or f"{path}.".startswith(NEW_HEADS)
        if is_head or "default" not in layer.lora_A or not isinstance(layer.lora_A["default"], torch.nn.Linear):
            raise ValueError(f"{path} cannot be adapted, as it is a head, an embedding or a convolution.")
        name, experts = f"{path.replace('.base_layer', '')}.{leaf}", len(weight) if weight.ndim == 3 else 0
        is_transposed = getattr(layer.get_base_layer(), "is_transposed", False) if experts else layer.fan_in_fan_out
        factors = f"{path}.lora_A.default.weight", f"{path}.lora_B.default.weight"
        yield name, Delta(*factors, layer.scaling["default"], experts, is_transposed, name not in stacked)


def _check_file(file: str, shapes: dict[str, tuple[int, ...]]) -> None:
    with safetensors.safe_open(file, "pt") as opened:
        stored = {name: tuple(opened.get_slice(name).get_shape()) for name in opened.keys()}  # noqa: SIM118
    for name, shape in shapes.items():
        if stored.pop(stored_name(name), None if is_adapter(name) else shape) != shape:
            raise ValueError(f"it has no {stored_name(name)} of shape {shape}.")
    if stored:
        raise ValueError(f"the model has no place for its {min(stored)}.")
