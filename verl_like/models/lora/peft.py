"""LoRA through PEFT, which matches the target modules and provides the LoRA layers."""

import copy
import importlib.util
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from verl_like.compat.bitsandbytes import has_bitsandbytes, import_bitsandbytes
from verl_like.compat.peft import bypass_lora_layers, is_refused_target
from verl_like.config.roles import HeadType
from verl_like.config.sections.model import LoraSettings, has_lora
from verl_like.errors import ConfigError, describe_error
from verl_like.models.layer_kinds import (
    find_bypassed_linears,
    find_selectors,
    is_inside,
    is_irregular_linear,
    is_linear,
)
from verl_like.models.loading import VALUE_HEAD_PREFIXES, ModelSource
from verl_like.models.lora.adapter import LoraAdapter, LoraDelta, peft_file_key
from verl_like.models.lora.stored import UnsupportedAdapter, find_adapter_weights, read_lora_config
from verl_like.models.weights.names import is_lora_weight, stacked_expert_names, unique_state_dict
from verl_like.models.weights.stored import map_tensors

_ALL_LINEAR = "all-linear"
_TASK_TYPES = {"lm": "CAUSAL_LM", "value": "TOKEN_CLS", "reward": "SEQ_CLS"}
_VALUE_HEAD_MODULES = [prefix.rstrip(".") for prefix in VALUE_HEAD_PREFIXES]


def resolve_lora_adapter(
    source: ModelSource, head: HeadType, keys: LoraSettings, role: str, seed: int, *, screens_targets: bool = True
) -> LoraAdapter | None:
    """Return the adapter that a role's LoRA keys ask for, or None if they ask for none. No weight is read.

    Without `screens_targets`, `all-linear` is whatever PEFT takes it for, as it was for the runs of earlier releases.
    """
    section = "model" if role == "actor" else f"{role}.model"
    if not has_lora(keys):
        return None
    if not importlib.util.find_spec("peft"):
        raise ConfigError(f"{section}.lora_rank needs PEFT: pip install '.[lora]'")
    if keys.quantization and not has_bitsandbytes():
        raise ConfigError(f"{section}.quantization needs bitsandbytes: pip install '.[qlora]'")
    model = source.build_skeleton(head)
    head_names = [name for name, _ in model.named_parameters() if head != "lm" and name.startswith(VALUE_HEAD_PREFIXES)]
    try:
        lora_config = _build_lora_config(keys, head)
        if screens_targets and not keys.lora_adapter_path and keys.target_modules == _ALL_LINEAR:
            lora_config = _screen_default_targets(model, lora_config)
        resolved = _inject_lora_layers(model, lora_config).to_dict()
        weights_file = find_adapter_weights(keys.lora_adapter_path) if keys.lora_adapter_path else None
        deltas = dict(_find_deltas(model))
        shapes = {
            name: tuple(tensor.shape)
            for name, tensor in unique_state_dict(model).items()
            if is_lora_weight(name) or name in head_names
        }
        if weights_file:
            _check_weights_file(weights_file, shapes)
    except UnsupportedAdapter as error:
        raise ConfigError(f"{section}.lora_adapter_path={keys.lora_adapter_path} {error}") from None
    except Exception as error:  # PEFT, the Hub and safetensors raise their own types.
        key = f"{section}.lora_adapter_path" if keys.lora_adapter_path else f"{section}.target_modules"
        value = keys.lora_adapter_path or keys.target_modules
        raise ConfigError(
            f"{key}={value} does not fit {source.path}: {describe_error(error).splitlines()[0]}"
        ) from None
    config = {name: sorted(field) if isinstance(field, set) else field for name, field in resolved.items()}
    config |= {"base_model_name_or_path": source.path, "inference_mode": True, "task_type": _TASK_TYPES[head]}
    config["revision"] = source.commit()  # Of the base, which PEFT's Auto classes load.
    config["modules_to_save"] = sorted({name.partition(".")[0] for name in head_names}) or None
    return LoraAdapter(
        peft_config=config,
        deltas=deltas,
        shapes=shapes,
        seed=seed,
        initial_weights_file=weights_file,
        init=keys.lora_init,
        base_quantization=keys.quantization,
    )


def attach_lora_adapter(model: Any, adapter: LoraAdapter) -> None:
    """Add LoRA layers to a model that has no weights yet. What the adapter trains is float32; the rest is frozen."""
    from peft import LoraConfig

    _inject_lora_layers(model, LoraConfig.from_peft_type(**adapter.peft_config))
    model.requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name in adapter.shapes:
            parameter.data = parameter.data.float()
            parameter.requires_grad_()


def disable_lora_adapter(model: Any) -> AbstractContextManager[None]:
    """Return a context in which the model computes as its base model."""
    return bypass_lora_layers([module for module in model.modules() if hasattr(module, "lora_A")])


def _build_lora_config(keys: LoraSettings, head: HeadType) -> Any:
    from peft import LoraConfig

    if keys.lora_adapter_path:
        return read_lora_config(keys.lora_adapter_path, LoraConfig, _VALUE_HEAD_MODULES)
    alpha, targets = keys.lora_alpha, keys.target_modules
    # PEFT reads any string as a regex of the whole module path, which a bare name never matches.
    if isinstance(targets, str) and re.fullmatch(r"\w+", targets):
        targets = [targets]
    config = LoraConfig(
        r=keys.lora_rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        target_modules=targets,
        exclude_modules=keys.exclude_modules,
    )
    if targets == _ALL_LINEAR and head != "lm":
        _exclude_modules(config, _VALUE_HEAD_MODULES)
    return config


def _exclude_modules(config: Any, paths: list[str]) -> None:
    excluded = config.exclude_modules or []
    if isinstance(excluded, str):
        config.exclude_modules = "|".join([excluded, *map(re.escape, paths)])
    elif paths:
        config.exclude_modules = {*excluded, *paths}


def _screen_default_targets(model: Any, config: Any) -> Any:
    """Return the config of `all-linear` without routers, indexers, and the layers that LoRA cannot adapt."""
    selectors = find_selectors(model)
    unfit = {
        path
        for path, module in model.named_modules()
        if is_linear(module)
        and (
            is_inside(path, selectors)
            or is_irregular_linear(module)
            or is_refused_target(config, model, path.rpartition(".")[2])
        )
    }
    _exclude_modules(config, sorted(unfit | find_bypassed_linears(model)))
    if not selectors:
        return config
    # In some families PEFT adds the experts and the router as bare parameters, to which no exclusion applies.
    resolved = _inject_lora_layers(copy.deepcopy(model), config)
    of_selectors = [f".{name}" for name, _ in model.named_parameters() if is_inside(name, selectors)]
    resolved.target_parameters = [
        target
        for target in sorted(resolved.target_parameters or ())
        if not any(name.endswith(f".{target}") for name in of_selectors)
    ] or None
    return resolved


def _inject_lora_layers(model: Any, config: Any) -> Any:
    """Wrap the target modules in LoRA layers on the meta device, and return the config as PEFT has resolved it."""
    from peft import inject_adapter_in_model

    if has_bitsandbytes():
        import_bitsandbytes()  # Before PEFT does.
    config = copy.deepcopy(config)
    config.modules_to_save = None  # A value head is trained in place, not as PEFT's copy.
    config.task_type = None
    config.init_lora_weights = True
    config.lora_dropout = 0.0  # Dropout would make the gradient depend on how a batch is split.
    with warnings.catch_warnings(action="ignore"), torch.device("meta"):
        inject_adapter_in_model(config, model.eval())
    return model.eval().peft_config["default"]


def _find_deltas(model: Any) -> Iterator[tuple[str, LoraDelta]]:
    """Yield the name of each weight that a LoRA layer adapts, with its update."""
    stacked, lm_head = stacked_expert_names(model), model.get_output_embeddings()
    for path, layer in model.named_modules():
        if not hasattr(layer, "lora_A"):
            continue
        base_layer = layer.get_base_layer()
        parameter_name = getattr(layer, "parameter_name", "weight")
        weight = getattr(base_layer, parameter_name)
        is_head = layer is lm_head or f"{path}.".startswith(VALUE_HEAD_PREFIXES)
        if is_head or "default" not in layer.lora_A or not isinstance(layer.lora_A["default"], torch.nn.Linear):
            raise ValueError(f"{path} cannot be adapted, as it is a head, an embedding or a convolution.")
        if is_irregular_linear(base_layer) and not hasattr(layer, "parameter_name"):
            raise ValueError(f"{path} cannot be adapted, as it computes more than a linear layer does.")
        name = f"{path.replace('.base_layer', '')}.{parameter_name}"
        num_experts = len(weight) if weight.ndim == 3 else 0
        delta = LoraDelta(
            a_name=f"{path}.lora_A.default.weight",
            b_name=f"{path}.lora_B.default.weight",
            scaling=layer.scaling["default"],
            num_experts=num_experts,
            is_transposed=getattr(base_layer, "is_transposed", False) if num_experts else layer.fan_in_fan_out,
            is_unstacked=name in stacked,
        )
        yield name, delta


def _check_weights_file(file: str, shapes: dict[str, tuple[int, ...]]) -> None:
    """Raise ValueError unless an adapter file holds exactly these tensors. It may lack a value head."""
    stored = {name: tuple(tensor.shape) for name, tensor in map_tensors(file).items()}
    for name, shape in shapes.items():
        if stored.pop(peft_file_key(name), None if is_lora_weight(name) else shape) != shape:
            raise ValueError(f"it has no {peft_file_key(name)} of shape {shape}. Check its base, or merge it first.")
    if stored:
        raise ValueError(f"plain LoRA has no place for its {min(stored)}. Merge it with PEFT, and train the result.")
