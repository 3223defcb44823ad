"""Selects the rollout engine that a config asks for, and checks its settings before any model loads."""

import importlib.util
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from verl_like.config import Config
from verl_like.config.keys import AUTO
from verl_like.errors import ConfigError
from verl_like.models.loading import ModelSource
from verl_like.models.lora.adapter import LoraAdapter
from verl_like.models.weights.files import WeightFiles
from verl_like.parallel.dims import get_num_experts, get_num_kv_heads
from verl_like.platforms import Platform
from verl_like.rollout.engine import REMOTE, RolloutSpec, find_temperature_error
from verl_like.rollout.traits import BUILTIN_ENGINE, ENGINE_TRAITS

logger = logging.getLogger(__name__)

_EXTERNAL_ENGINES = [name for name, traits in ENGINE_TRAITS.items() if not traits.is_builtin]
# The LoRA adapters that vLLM and SGLang can both load.
_SUPPORTED_LORA_TARGETS = re.compile(r"model\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj\.weight")
_MAX_LORA_RANK = 512
_LIST_INSTALLED_SCRIPT = "import importlib.util, sys; print(*filter(importlib.util.find_spec, sys.argv[1:]))"


def build_rollout_spec(
    config: Config, source: ModelSource, platform: Platform, pool: tuple[int, int], max_model_len: int
) -> RolloutSpec:
    """Select and check the engine for a pool of (nodes, workers per node), and return its spec."""
    rollout = config.rollout
    bucket_bytes = int(rollout.update_weights_bucket_megabytes * 2**20)
    if rollout.name == REMOTE:
        if source.images:
            raise ConfigError(
                "rollout.name=remote is sent token ids alone, and the data has images. Choose another engine."
            )
        if rollout.remote.nameserver and not importlib.util.find_spec("dns"):
            raise ConfigError("rollout.remote.nameserver needs dnspython: pip install '.[serve]'")
        return RolloutSpec(
            source, config.model.dtype, engine=REMOTE, max_model_len=max_model_len, bucket_bytes=bucket_bytes
        )

    engine, python = _select_engine(rollout.name, rollout.python, platform)
    tp_size = rollout.tensor_model_parallel_size
    if tp_size > 1 and not ENGINE_TRAITS[engine].supports_tensor_parallel:
        logger.info(
            "No effect on the %s engine, which has a replica on each worker: rollout.tensor_model_parallel_size", engine
        )
        tp_size = 1
    check_tensor_parallel(tp_size, source.config().get_text_config(), *pool)
    all_kwargs = vars(rollout.engine_kwargs).get(engine, {})
    engine_kwargs = {name: value for name, value in all_kwargs.items() if value is not None}
    _check_engine_limits(config, engine, engine_kwargs)
    if rollout.quantization:  # The engine's own option may name another kind of FP8.
        engine_kwargs.setdefault("quantization", ENGINE_TRAITS[engine].fp8_method)
    wants_experts = rollout.enable_rollout_routing_replay or config.actor.router_replay.mode == "R3"
    return RolloutSpec(
        source=source,
        dtype=config.model.dtype,
        max_num_seqs=rollout.max_num_seqs,
        gpu_memory_utilization=float(rollout.gpu_memory_utilization),
        engine=engine,
        python=python,
        tp_size=tp_size,
        max_model_len=max_model_len,
        enable_sleep_mode=rollout.free_cache_engine and not rollout.n_gpus_per_node,
        bucket_bytes=bucket_bytes,
        engine_kwargs=engine_kwargs,
        log_directory=Path(config.trainer.default_local_dir, "engine_logs").expanduser().absolute(),
        speculation=rollout.speculation if rollout.speculation.enable else None,
        per_request_seed=rollout.per_request_seed,
        returns_routed_experts=wants_experts and bool(get_num_experts(source.config())),
    )


def _check_engine_limits(config: Config, engine: str, engine_kwargs: dict[str, Any]) -> None:
    """Refuse the settings that this engine cannot honour."""
    rollout, traits = config.rollout, ENGINE_TRAITS[engine]
    temperatures = {
        "rollout.temperature": rollout.temperature,
        "rollout.final_temperature": rollout.final_temperature,
        "rollout.val_kwargs.temperature": rollout.val_kwargs.temperature,
        "eval.temperature": config.eval.temperature,
    }
    for key, temperature in temperatures.items():
        if error := find_temperature_error(engine, temperature or 0):
            raise ConfigError(f"{error} Change {key}.")
    if (rollout.quantization or engine_kwargs.get("quantization")) and not traits.fp8_method:
        section = "rollout" if rollout.quantization else f"rollout.engine_kwargs.{engine}"
        raise ConfigError(
            f"{traits.display_name} cannot take new weights once it has quantized its own. Remove "
            f"{section}.quantization, or use vLLM or the built-in engine, which quantize each update again."
        )
    truncates = rollout.top_p < 1 or rollout.top_k > 0 or rollout.min_p > 0
    if rollout.speculation.enable and truncates and not traits.can_speculate_with_truncation:
        raise ConfigError(
            f"{traits.display_name} reports a drafted token's log-prob after top-k, top-p and min-p, and training "
            "needs it before. Remove rollout.top_k, rollout.top_p and rollout.min_p, or rollout.speculation.enable."
        )


def select_lora_to_sync(spec: RolloutSpec, adapter: LoraAdapter | None, workers_per_node: int) -> LoraAdapter | None:
    """Return the LoRA adapter if weight sync can send it alone, or None if the engine needs merged weights."""
    if adapter is None or spec.engine == REMOTE:
        return None
    if reason := _find_lora_unsupported_reason(spec, adapter, workers_per_node):
        logger.info("The %s engine is sent merged weights, and not the adapter: %s.", spec.engine, reason)
        return None
    return adapter


def _find_lora_unsupported_reason(spec: RolloutSpec, adapter: LoraAdapter, workers_per_node: int) -> str | None:
    is_builtin = ENGINE_TRAITS[spec.engine].is_builtin
    if is_builtin and spec.python is not None:
        return "the engine runs in a process of its own"
    if adapter.base_quantization:
        is_alike = is_builtin and not spec.engine_kwargs.get("quantization")
        return None if is_alike else f"the engine does not hold the base in {adapter.base_quantization}"
    if is_builtin and not WeightFiles(spec.source, "lm", spec.source.build_skeleton()).needs_no_conversion:
        return "the base model's files need converting"
    if spec.source.quantization() is not None:
        return "the base model's files are quantized"
    if spec.tp_size > workers_per_node:
        return "a replica spans nodes"
    if is_builtin:
        return None
    if adapter.peft_config.get("target_parameters") or not all(map(_SUPPORTED_LORA_TARGETS.fullmatch, adapter.deltas)):
        return "it adapts more than plain attention and feed-forward layers"
    if any(adapter.peft_config.get(name) for name in ("rank_pattern", "alpha_pattern", "use_rslora")):
        return "its layers differ in rank or scale"
    if adapter.rank > _MAX_LORA_RANK:
        return f"its rank is above {_MAX_LORA_RANK}"
    return None


def _select_engine(name: str, python: str | None, platform: Platform) -> tuple[str, str | None]:
    """Resolve `rollout.name` and `rollout.python`. The interpreter is None for an engine inside the worker."""
    if name == AUTO and platform.is_cpu:
        logger.info("rollout.name=auto takes %s, the fastest on a CPU", BUILTIN_ENGINE)
        return BUILTIN_ENGINE, None
    if name == BUILTIN_ENGINE and python is None:
        return name, None
    found = shutil.which(os.path.expanduser(python or sys.executable))
    if found is None:
        raise ConfigError(
            f"rollout.python={python} is not a program. Give an interpreter, such as .venv-vllm/bin/python."
        )
    # Links are not resolved: a virtual environment's interpreter is a link, and its location selects the environment.
    interpreter = os.path.abspath(found)
    installed = _list_installed_engines(interpreter)
    if name == AUTO and installed:
        logger.info("rollout.name=auto takes %s", installed[0])
        return installed[0], interpreter
    if name == AUTO:
        logger.info("rollout.name=auto takes %s: vLLM and SGLang are not installed", BUILTIN_ENGINE)
        return BUILTIN_ENGINE, None
    if name not in (*installed, BUILTIN_ENGINE):
        if build := platform.builds.get(name):
            raise ConfigError(f"rollout.name={name}, but {interpreter} has no {name}. Install {build.package} there.")
        raise ConfigError(
            f"rollout.name={name}, but {interpreter} has no {name}. Run scripts/install_engine.sh {name} and set "
            f"rollout.python=.venv-{name}/bin/python, or set rollout.name={BUILTIN_ENGINE}."
        )
    return name, interpreter


def _list_installed_engines(interpreter: str) -> list[str]:
    command = [interpreter, "-P", "-c", _LIST_INSTALLED_SCRIPT, *_EXTERNAL_ENGINES]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        raise ConfigError(f"rollout.python={interpreter} does not run as Python 3.11 or newer.") from None
    return [name for name in _EXTERNAL_ENGINES if name in result.stdout.split()]


def check_tensor_parallel(tp_size: int, model_config: Any, num_nodes: int, workers_per_node: int) -> None:
    """Refuse a rollout tensor-parallel size that does not fit the model's heads or the pool's shape."""
    if tp_size == 1:
        return
    setting = f"rollout.tensor_model_parallel_size={tp_size}"
    num_heads = model_config.num_attention_heads
    num_kv_heads = get_num_kv_heads(model_config)
    # With GQA, the engines replicate the KV heads when there are more ranks than those.
    valid_sizes = [
        size for size in range(1, num_heads + 1) if num_heads % size == 0 and _one_divides_other(size, num_kv_heads)
    ]
    if tp_size not in valid_sizes:
        raise ConfigError(
            f"{setting} does not divide the model's {num_heads} attention heads and {num_kv_heads} KV heads. "
            f"Choose from {', '.join(map(str, valid_sizes))}."
        )
    if not _one_divides_other(tp_size, workers_per_node) or (num_nodes * workers_per_node) % tp_size:
        raise ConfigError(
            f"{setting} must divide the {workers_per_node} worker(s) on a node of the rollout's pool, or be a number "
            f"of whole nodes that divides its {num_nodes}. Lower it, or raise n_gpus_per_node."
        )


def _one_divides_other(first: int, second: int) -> bool:
    return max(first, second) % min(first, second) == 0
