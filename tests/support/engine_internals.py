"""Checks of verl_like.compat against the real vLLM or SGLang. The engine's own interpreter runs this script."""

import asyncio
import inspect
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from verl_like.platforms import get_platform


def check_vllm():
    from vllm.model_executor.model_loader import reload
    from vllm.v1.executor import multiproc_executor
    from vllm.v1.worker.gpu.sample import sampler as sampler_module

    from verl_like.compat.vllm import (
        HeadlessWorkers,
        finish_weight_reload,
        report_log_probs_before_truncation,
        start_weight_reload,
    )

    def sample(is_patched):
        """Run the GPU sampler's own `sample`, with stand-ins for its kernels. Top-k leaves only token 1."""
        sampler = object.__new__(sampler_module.Sampler)
        vars(sampler).update(use_flashinfer=False, use_xpu_sampler=False, use_fp64_gumbel=False)
        sampler.sampling_states = mock.Mock(**{"get_top_k_top_p.return_value": (torch.tensor([1]), None, False)})
        sampler.apply_sampling_params = lambda logits, *_, **__: logits
        if is_patched:
            report_log_probs_before_truncation(SimpleNamespace(model_runner=SimpleNamespace(sampler=sampler)))
        with mock.patch.multiple(
            sampler_module,
            apply_top_k_top_p=lambda logits, *_, **__: logits.masked_fill_(logits < logits.max(), -torch.inf),
            gumbel_sample=lambda logits, *_, **__: logits.isfinite().nonzero()[:, 1],
        ):
            token_ids, logits = sampler.sample(torch.tensor([[1.0, 3.0, 2.0]]), *[None] * 7)
        return token_ids.tolist(), logits.tolist()

    assert sample(is_patched=False) == ([1], [[-torch.inf, 3.0, -torch.inf]])
    assert sample(is_patched=True) == ([1], [[1.0, 3.0, 2.0]])

    with (
        mock.patch.object(reload, "start_reload", autospec=True) as start,
        mock.patch.object(reload, "finish_reload", autospec=True) as finish,
    ):
        start_weight_reload("model")
        finish_weight_reload("model", "config", "device")
    assert start.called and finish.called

    # The real constructor, up to the point where it would start workers.
    executor_class = multiproc_executor.MultiprocExecutor
    with mock.patch.object(executor_class, "_get_parallel_sizes", autospec=True, side_effect=LookupError) as sizes:
        try:
            HeadlessWorkers(mock.Mock())
        except LookupError:
            assert sizes.call_args.args[0].is_failed is False
        else:
            raise AssertionError("the executor was not built")


def check_sglang():
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    from verl_like.compat.sglang import AsyncEngineControl

    # Each call must fit the real method's signature, and carries one of SGLang's real messages.
    manager = mock.create_autospec(TokenizerManager, instance=True)
    manager.flush_cache.side_effect = [SimpleNamespace(success=False), SimpleNamespace(success=True, message="")]
    updating = (manager.begin_weight_update, manager.update_weights_from_tensor, manager.end_weight_update)
    for method in updating:
        method.return_value = True, ""
    control = AsyncEngineControl(SimpleNamespace(tokenizer_manager=manager))

    async def call_everything():
        control.abort("request")
        control.abort_all()
        await control.flush_cache()
        await control.update_weights([b""], "loader")
        await control.release_memory()
        await control.resume_memory(["weights"])

    asyncio.run(call_everything())
    assert not inspect.iscoroutinefunction(TokenizerManager.abort_request)
    assert all(method.await_count == 1 for method in updating) and manager.flush_cache.await_count == 2
    assert manager.update_weights_from_tensor.call_args.args[0].load_format == "loader"
    assert manager.resume_memory_occupation.call_args.args[0].tags == ["weights"]


if __name__ == "__main__":
    get_platform("cpu").prepare_engine_process(sys.argv[1])
    globals()[f"check_{sys.argv[1]}"]()
