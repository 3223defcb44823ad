"""Checks of verl_like.compat against the real vLLM or SGLang. The engine's own interpreter runs this script."""

import asyncio
import inspect
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from verl_like.platforms import get_platform
from verl_like.rollout.process.protocol import LaunchConfig
from verl_like.rollout.requests import SamplingParams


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

    def sample(is_patched, min_p=0.0):
        """Run the GPU sampler's own `sample`, with stand-ins for its kernels. Each truncation drops one token."""

        def drop_lowest(logits, *_, **__):
            return logits.masked_fill_(logits == logits[logits.isfinite()].min(), -torch.inf)

        sampler = object.__new__(sampler_module.Sampler)
        vars(sampler).update(use_flashinfer=False, use_xpu_sampler=False, use_fp64_gumbel=False)
        sampler.sampling_states = states = SimpleNamespace(
            min_p=SimpleNamespace(np=np.array([min_p])),
            get_top_k_top_p=lambda *_: (torch.tensor([2]), None, False),
            apply_top_k_top_p=drop_lowest,
            apply_min_p=lambda logits, *_: min_p and drop_lowest(logits),
            **dict.fromkeys(("any_greedy", "any_explicit_seed", "temperature", "seeds"), mock.Mock()),
        )
        sampler.apply_sampling_params = lambda logits, *_, **__: (states.apply_min_p(logits), logits)[1]
        if is_patched:
            report_log_probs_before_truncation(SimpleNamespace(model_runner=SimpleNamespace(sampler=sampler)))
        with mock.patch.multiple(
            sampler_module,
            apply_top_k_top_p=lambda logits, top_k, *_, **__: logits if top_k is None else drop_lowest(logits),
            gumbel_sample=lambda logits, *_, **__: logits.isfinite().nonzero()[:, 1],
        ):
            token_ids, logits = sampler.sample(torch.tensor([[1.0, 3.0, 2.0]]), None, None, np.array([0]), *[None] * 4)
        return token_ids.tolist(), logits.tolist()

    assert sample(is_patched=False) == ([1, 2], [[-torch.inf, 3.0, 2.0]])
    assert sample(is_patched=True) == ([1, 2], [[1.0, 3.0, 2.0]])
    assert sample(is_patched=False, min_p=0.5) == ([1], [[-torch.inf, 3.0, -torch.inf]])
    assert sample(is_patched=True, min_p=0.5) == ([1], [[1.0, 3.0, 2.0]])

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
    check_vllm_routed_experts()


def check_vllm_routed_experts():
    """Its runner for CPUs returns none, so only its engine is a stand-in. Arguments and outputs are its own classes."""
    from vllm.outputs import CompletionOutput

    from verl_like.rollout import vllm as adapter_module

    experts, asked = np.arange(12, dtype=np.uint8).reshape(3, 2, 2), []

    async def generate(prompt, params, request_id, lora_request):
        asked.append(params.routed_experts_prompt_start)
        log_probs = [{7: SimpleNamespace(logprob=-1.0)}]
        yield SimpleNamespace(outputs=[CompletionOutput(0, "", [7], None, log_probs, experts, "length")])

    settings = {"engine": "vllm", "platform": "cpu", "model": ".", "trust_remote_code": False, "dtype": "float32"}
    limits = {"max_num_seqs": 1, "gpu_memory_utilization": 0.5, "max_model_len": 9, "weight_sockets": [""]}
    with mock.patch.object(adapter_module, "AsyncLLM") as engine_class:
        engine_class.from_engine_args.return_value.generate = generate
        adapter = adapter_module.VLLMAdapter(
            LaunchConfig(**settings, **limits, engine_kwargs={}, returns_routed_experts=True)
        )
    assert engine_class.from_engine_args.call_args.args[0].aux_output_config.enabled
    wanted, unwanted = (
        asyncio.run(adapter.generate("id", [3] * 5, SamplingParams(1, routed_experts_start=start), None))
        for start in (2, None)
    )
    assert asked == [2, 0] and wanted.routed_experts[0] is experts and unwanted.routed_experts == ()


def check_sglang_draft_masks():
    """Its build for CPUs cannot speculate, so only its walk through a tree of drafts is run."""
    from sglang.srt.sampling.grammar_mask import traverse_tree

    from tests.support import tiny
    from verl_like.chat.constraints import Constraint
    from verl_like.rollout.grammar.matcher import GrammarCompiler
    from verl_like.rollout.grammar.sglang import GrammarBackend, encode_grammar

    compiler, constraint = GrammarCompiler(tiny.tokenizer, tiny.VOCABULARY), Constraint("regex", "a(bd|ce)")
    a, b, c = tiny.tokenizer().convert_tokens_to_ids(list("abc"))
    grammar = GrammarBackend(compiler).dispatch_regex(encode_grammar(constraint, frozenset({tiny.EOS}), ())).copy()
    grammar.accept_token(a)
    masks = grammar.allocate_vocab_mask(tiny.VOCABULARY, 3, "cpu")
    children, siblings = torch.tensor([1, -1, -1]), torch.tensor([-1, 2, -1])
    traverse_tree(children, siblings, torch.tensor([a, b, c]), grammar, masks, vocab_size=tiny.VOCABULARY)
    expected = [compiler.start(constraint, {tiny.EOS}, ids).compute_mask().tolist() for ids in ([a], [a, b], [a, c])]
    assert masks.tolist() == expected


def check_sglang():
    check_sglang_draft_masks()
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
