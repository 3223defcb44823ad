"""Checks what an adapter would do on a GPU against the engine's real classes. The engine's interpreter runs this."""

import asyncio
import inspect
import sys
from contextlib import suppress
from dataclasses import fields, replace
from typing import get_args
from unittest import mock

from verl_like.platforms import get_platform
from verl_like.platforms.engines import EngineRequirements
from verl_like.rollout.process.protocol import LaunchConfig, LoRAOptions, SpeculativeOptions
from verl_like.rollout.requests import SamplingParams
from verl_like.rollout.traits import ENGINE_TRAITS

SPECULATION = SpeculativeOptions(max_draft_tokens=4, min_acceptance=0.5)


def find_discarded_in_sleep(level):
    """Run vLLM's GPU worker's `sleep` on a stand-in for a device, and return the parameters that it discards."""
    from vllm.v1.worker import gpu_worker

    worker = mock.Mock(**{"_discardable_parameters.return_value": {"weight"}})
    worker.vllm_config.model_config.enable_nccl_comm_suspend = False
    with (
        mock.patch.object(gpu_worker, "_bound_model_loader", return_value=None),
        mock.patch.multiple("torch.accelerator", synchronize=lambda: None, get_memory_info=lambda: (0, 0)),
    ):
        gpu_worker.Worker.sleep(worker, level)
    return worker.sleep_mode_backend.suspend.call_args.args[0]


def flatten_literal(annotation):
    """Return the values of a Literal, or of a union of them."""
    return [value for part in get_args(annotation) for value in flatten_literal(part)] or [annotation]


def check_vllm(launch):
    from vllm.config.speculative import SpeculativeConfig, SpeculativeMethod
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.executor.abstract import SLEEP_TAGS
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from verl_like.rollout import vllm as adapter

    arguments = adapter.build_engine_args(launch)
    assert arguments.enable_sleep_mode and arguments.gpu_memory_utilization == 0.4
    assert arguments.tensor_parallel_size == 2
    assert inspect.signature(AsyncLLM.sleep).bind(None, adapter.SLEEP_LEVEL).arguments["level"] == 2
    assert find_discarded_in_sleep(adapter.SLEEP_LEVEL) == {"weight"}
    assert find_discarded_in_sleep(adapter.LORA_SLEEP_LEVEL) == set()
    drafting = adapter.build_engine_args(replace(launch, speculation=SPECULATION)).speculative_config
    assert drafting.keys() <= {field.name for field in fields(SpeculativeConfig)}
    assert drafting["method"] in flatten_literal(SpeculativeMethod)
    assert set(adapter.SLEEP_TAGS) == SLEEP_TAGS

    # The GPU's model runner samples with the attribute that `report_log_probs_before_truncation` patches.
    runner = mock.MagicMock(batch_sharder=None, **{"sampler.side_effect": LookupError})
    with suppress(LookupError):
        GPUModelRunner.sample(runner, mock.MagicMock(), mock.MagicMock(num_draft_tokens=0), None)
    assert runner.sampler.called

    with mock.patch.object(AsyncLLM, "from_engine_args", autospec=True) as start:
        adapter.VLLMAdapter(launch)
    h100 = mock.Mock(**{f"is_{kind}.return_value": False for kind in ("cpu", "tpu")})
    h100.configure_mock(**{"get_device_total_memory.return_value": 80 * 2**30, "get_device_name.return_value": "H100"})
    h100.is_device_capability.side_effect = lambda capability: capability == (9, 0)
    with mock.patch("vllm.engine.arg_utils.current_platform", h100):
        assert arguments.get_batch_defaults(1)[0][start.call_args.kwargs["usage_context"]] == 16384


def check_sglang(launch):
    import msgspec
    from sglang.srt import constants
    from sglang.srt.environ import envs
    from sglang.srt.sampling.sampling_params import SamplingParams as Sampling
    from sglang.srt.server_args import ServerArgs
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    from verl_like.rollout import sglang as adapter

    for is_seeded in (True, False):
        generate = mock.AsyncMock(return_value={"meta_info": {"output_token_logprobs": [(0.0, 5)]}})
        engine = mock.MagicMock(async_generate=generate)
        # A class, since the adapter derives its own from it.
        with mock.patch.object(adapter, "Engine", type("Engine", (), {"__new__": lambda _, got=engine, **__: got})):
            built = adapter.SGLangAdapter(replace(launch, per_request_seed=is_seeded))
            asyncio.run(built.generate("request", [1], SamplingParams(1, seed=7), None))
        assert Sampling(**generate.call_args.kwargs["sampling_params"]).sampling_seed == (7 if is_seeded else None)
    with mock.patch.dict("os.environ", ENGINE_TRAITS["sglang"].environment):
        assert envs.SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK.get() is False

    arguments = adapter.build_engine_args(launch)
    needs = EngineRequirements(["4"], 0.4, True, 1, 1, 8, 64, has_adapter=True)
    options = get_platform("cuda").engine_setup("sglang", needs).options
    adapted = adapter.build_engine_args(
        replace(launch, lora=LoRAOptions(8, ["q_proj"]), speculation=SPECULATION, engine_kwargs=options)
    )
    assert arguments.keys() | adapted.keys() <= {field.name for field in msgspec.structs.fields(ServerArgs)}
    assert SpeculativeAlgorithm.from_string(adapted["speculative_algorithm"]).is_ngram()
    assert adapted["enable_weights_cpu_backup"]  # Or the base model is gone after a sleep.
    assert (arguments["enable_memory_saver"], arguments["mem_fraction_static"], arguments["tp_size"]) == (True, 0.4, 2)
    assert {constants.GPU_MEMORY_TYPE_WEIGHTS, constants.GPU_MEMORY_TYPE_KV_CACHE} <= set(
        constants.GPU_MEMORY_ALL_TYPES
    )


if __name__ == "__main__":
    engine, model = sys.argv[1:]
    get_platform("cpu").prepare_engine_process(engine)
    setup = get_platform("cuda").engine_setup(engine, EngineRequirements(["4", "5"], 0.4, True, 1, 1, 8, 64))
    assert setup.environment["CUDA_VISIBLE_DEVICES"] == "4,5"
    launch = LaunchConfig(
        engine=engine,
        platform="cuda",
        model=model,
        trust_remote_code=False,
        dtype="bfloat16",
        max_num_seqs=8,
        gpu_memory_utilization=0.4,
        max_model_len=64,
        weight_sockets=["first", "second"],
        engine_kwargs=setup.options,
    )
    globals()[f"check_{engine}"](launch)
