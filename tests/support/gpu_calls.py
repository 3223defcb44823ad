"""Run by an engine's own interpreter: what its adapter would do on a GPU, against the engine's real definitions."""

import asyncio
import inspect
import sys
from dataclasses import fields, replace
from unittest import mock

from verl_like.platforms import get_platform
from verl_like.platforms.engines import EngineNeeds
from verl_like.rollout.process import child
from verl_like.rollout.process.protocol import Launch
from verl_like.rollout.requests import SamplingParams


def check_vllm(launch):
    from vllm.config.speculative import SpeculativeConfig, SpeculativeMethod
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.executor.abstract import SLEEP_TAGS
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu_worker import Worker

    from verl_like.rollout import vllm as adapter

    arguments = adapter.engine_arguments(launch)
    assert (arguments.enable_sleep_mode, arguments.gpu_memory_utilization, arguments.tensor_parallel_size) == (
        True,
        0.4,
        2,
    )
    assert inspect.signature(AsyncLLM.sleep).bind(None, adapter.SLEEP_LEVEL).arguments["level"] == 2
    assert "if level == 2" in inspect.getsource(Worker.sleep)
    assert "else set()" in inspect.getsource(Worker.sleep) and adapter.BASE_SLEEP_LEVEL == 1  # It discards nothing.
    drafting = adapter.engine_arguments(replace(launch, speculation=(4, 0.5))).speculative_config
    assert drafting.keys() <= {field.name for field in fields(SpeculativeConfig)}
    assert f"'{drafting['method']}'" in repr(SpeculativeMethod)
    assert set(adapter.SLEEPING_PARTS) == SLEEP_TAGS
    assert "self.sampler = " in inspect.getsource(GPUModelRunner)
    draw = list(inspect.signature(Sampler._sample_random).parameters)
    assert draw[1] == "processed_logits" and {"top_k", "top_p"} <= set(draw)
    assert "self._sample_random(" in inspect.getsource(Sampler.sample)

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
        with mock.patch.object(adapter, "Engine") as engine:
            about = {"meta_info": {"output_token_logprobs": [(0.0, 5)]}}
            engine().async_generate = generate = mock.AsyncMock(return_value=about)
            built = adapter.SGLangAdapter(replace(launch, per_request_seed=is_seeded))
            asyncio.run(built.generate("request", [1], SamplingParams(1, seed=7), None))
        assert Sampling(**generate.call_args.kwargs["sampling_params"]).sampling_seed == (7 if is_seeded else None)
    with mock.patch.dict("os.environ", child._ENVIRONMENT):
        assert envs.SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK.get() is False

    arguments = adapter.engine_arguments(launch)
    needs = EngineNeeds(["4"], 0.4, True, 1, 1, 8, 64, has_adapter=True)
    options = get_platform("cuda").engine_setup("sglang", needs).options
    adapted = adapter.engine_arguments(replace(launch, lora=(8, ["q_proj"]), speculation=(4, 0.5), options=options))
    assert arguments.keys() | adapted.keys() <= {field.name for field in msgspec.structs.fields(ServerArgs)}
    assert SpeculativeAlgorithm.from_string(adapted["speculative_algorithm"]).is_ngram()
    assert adapted["enable_weights_cpu_backup"]  # Or the base is gone after a sleep.
    assert (arguments["enable_memory_saver"], arguments["mem_fraction_static"], arguments["tp_size"]) == (True, 0.4, 2)
    assert {constants.GPU_MEMORY_TYPE_WEIGHTS, constants.GPU_MEMORY_TYPE_KV_CACHE} <= set(
        constants.GPU_MEMORY_ALL_TYPES
    )


if __name__ == "__main__":
    engine, model = sys.argv[1:]
    get_platform("cpu").prepare_engine_process(engine)
    setup = get_platform("cuda").engine_setup(engine, EngineNeeds(["4", "5"], 0.4, True, 1, 1, 8, 64))
    assert setup.environment["CUDA_VISIBLE_DEVICES"] == "4,5"
    launch = Launch(engine, "cuda", model, False, "bfloat16", 8, 0.4, 64, ["first", "second"], {})
    globals()[f"check_{engine}"](replace(launch, options=setup.options))
