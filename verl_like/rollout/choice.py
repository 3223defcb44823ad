"""Which engine a config asks for, checked before any model loads."""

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
from verl_like.models.lora.adapter import Adapter
from verl_like.models.weights.files import WeightFiles
from verl_like.platforms import Platform
from verl_like.rollout.engine import REMOTE, RolloutSpec, temperature_fault

logger = logging.getLogger(__name__)

_PREFERRED = ("vllm", "sglang")
_SERVED_LAYERS = re.compile(r"model\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj\.weight")
_HIGHEST_RANK = 512
_LIST_INSTALLED = "import importlib.util, sys; print(*filter(importlib.util.find_spec, sys.argv[1:]))"


def rollout_spec(
    config: Config, source: ModelSource, platform: Platform, pool: tuple[int, int], longest: int
) -> RolloutSpec:
    settings = config.rollout
    bucket_bytes = int(settings.update_weights_bucket_megabytes * 2**20)
    if settings.name == REMOTE:
        if source.images:
            raise ConfigError("rollout.name=remote is sent token ids alone, and the data has images. Take another.")
        if settings.remote.nameserver and not importlib.util.find_spec("dns"):
            raise ConfigError("rollout.remote.nameserver needs dnspython: pip install '.[serve]'")
        return RolloutSpec(
            source, config.model.dtype, engine=REMOTE, longest_sequence=longest, bucket_bytes=bucket_bytes
        )
    engine, python = _choose(settings.name, settings.python, platform)
    size = settings.tensor_model_parallel_size
    if engine == "hf" and size > 1:
        logger.info(
            "No effect on the hf engine, which has a replica on each worker: rollout.tensor_model_parallel_size"
        )
        size = 1
    check_tensor_parallel(size, source.config().get_text_config(), *pool)
    for key, temperature in (
        ("rollout.temperature", settings.temperature),
        ("rollout.final_temperature", settings.final_temperature),
        ("rollout.val_kwargs.temperature", settings.val_kwargs.temperature),
        ("eval.temperature", config.eval.temperature),
    ):
        if fault := temperature_fault(engine, temperature or 0):
            raise ConfigError(f"{fault} Change {key}.")
    if engine == "sglang" and settings.engine_kwargs.sglang.get("quantization"):
        raise ConfigError(
            "SGLang cannot take new weights once it has quantized its own. Remove "
            "rollout.engine_kwargs.sglang.quantization, or use vLLM, which quantizes each update again."
        )
    if engine == "vllm" and settings.speculation.enable and (settings.top_p < 1 or settings.top_k > 0):
        raise ConfigError(
            "vLLM reports a drafted token's log-prob after top-k and top-p, and training needs it before. "
            "Remove rollout.top_k and rollout.top_p, or rollout.speculation.enable."
        )
    return RolloutSpec(
        source,
        config.model.dtype,
        settings.max_num_seqs,
        float(settings.gpu_memory_utilization),
        engine,
        python,
        size,
        longest,
        sleeps=settings.free_cache_engine and not settings.n_gpus_per_node,
        bucket_bytes=bucket_bytes,
        options={
            name: value for name, value in vars(settings.engine_kwargs).get(engine, {}).items() if value is not None
        },
        log_directory=Path(config.trainer.default_local_dir, "engine_logs").expanduser().absolute(),
        speculation=settings.speculation if settings.speculation.enable else None,
        per_request_seed=settings.per_request_seed,
    )


def adapter_to_send(spec: RolloutSpec, adapter: Adapter | None, per_node: int) -> Adapter | None:
    """None if the engine cannot load this one, and is sent merged weights."""
    if adapter is None or spec.engine == REMOTE:
        return None
    skeleton, is_ours = spec.source.skeleton(), spec.engine == "hf"
    obstacles = {
        "its files need converting": is_ours and not WeightFiles(spec.source, "lm", skeleton).are_usable,
        "its files are quantized": spec.source.quantization() is not None,
        "it runs apart": is_ours and spec.python is not None,
        "a replica spans nodes": spec.tensor_parallel > per_node,
        "it adapts more than plain attention and feed-forward layers": not is_ours
        and not all(_SERVED_LAYERS.fullmatch(name) for name in adapter.deltas),
        "its layers differ in rank or scale": not is_ours
        and any(adapter.settings.get(name) for name in ("rank_pattern", "alpha_pattern", "use_rslora")),
        f"its rank is above {_HIGHEST_RANK}": not is_ours and adapter.rank > _HIGHEST_RANK,
    }
    if obstacle := next((text for text, holds in obstacles.items() if holds), None):
        logger.info("The %s engine is sent merged weights, and not the adapter: %s.", spec.engine, obstacle)
    return None if obstacle else adapter


def _choose(name: str, python: str | None, platform: Platform) -> tuple[str, str | None]:
    if name == AUTO and platform.ray_resource is None:
        logger.info("rollout.name=auto takes hf, the fastest on a CPU")
        return "hf", None
    if name == "hf" and python is None:
        return name, None
    # Not resolved: a virtual environment's interpreter is a link, and is known by where the link lies.
    found = shutil.which(os.path.expanduser(python or sys.executable))
    if found is None:
        raise ConfigError(
            f"rollout.python={python} is not a program. Give an interpreter, such as .venv-vllm/bin/python."
        )
    interpreter = os.path.abspath(found)
    installed = _installed(interpreter)
    if name == AUTO:
        logger.info(
            "rollout.name=auto takes %s", installed[0] if installed else "hf: vLLM and SGLang are not installed"
        )
        return (installed[0], interpreter) if installed else ("hf", None)
    if name not in (*installed, "hf"):
        if build := platform.builds.get(name):
            raise ConfigError(f"rollout.name={name}, but {interpreter} has no {name}. Install {build.package} there.")
        raise ConfigError(
            f"rollout.name={name}, but {interpreter} has no {name}. Run scripts/install_engine.sh {name} and set "
            f"rollout.python=.venv-{name}/bin/python, or set rollout.name=hf."
        )
    return name, interpreter


def _installed(interpreter: str) -> list[str]:
    try:
        command = [interpreter, "-P", "-c", _LIST_INSTALLED, *_PREFERRED]
        answer = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        raise ConfigError(f"rollout.python={interpreter} does not run as Python 3.11 or newer.") from None
    return [name for name in _PREFERRED if name in answer.stdout.split()]


def check_tensor_parallel(size: int, model: Any, nodes: int, per_node: int) -> None:
    if size == 1:
        return
    key = f"rollout.tensor_model_parallel_size={size}"
    heads = model.num_attention_heads
    key_heads = getattr(model, "num_key_value_heads", None) or heads
    # The engines copy key heads when there are more ranks than those.
    usable = [n for n in range(1, heads + 1) if heads % n == 0 and max(n, key_heads) % min(n, key_heads) == 0]
    if size not in usable:
        raise ConfigError(
            f"{key} does not divide the model's {heads} attention heads and {key_heads} key heads. "
            f"Choose from {', '.join(map(str, usable))}."
        )
    if max(size, per_node) % min(size, per_node) or nodes * per_node % size:
        raise ConfigError(
            f"{key} must divide the {per_node} worker(s) on a node of the rollout's pool, or be a number of whole "
            f"nodes that divides its {nodes}. Lower it, or raise n_gpus_per_node."
        )
