"""Which families Megatron, vLLM and SGLang take, and that those which run here compute what Transformers does."""

import re
from functools import cache

import pytest
import transformers

from tests.families.test_sweep import FAMILIES, assert_engine_sampled_from
from tests.support import engines, oracle, parity
from tests.support.matrices import only
from tests.support.runs import ROOT, Run
from verl_like import ConfigError
from verl_like.errors import WorkerError
from verl_like.parallel.megatron_support import megatron_unsupported_reason

# Where each engine's source names the architectures that it has a model for.
REGISTRIES = {
    "vllm": ("vllm/model_executor/models/registry.py", r'^ +"(\w+)": \('),
    "sglang": ("sglang/srt/models/*.py", r"^class (\w+)\("),
}
COLUMNS = {"vllm": "vLLM", "sglang": "SGLang"}
# The others have not been tried, or need kernels that the engine's CPU build lacks, as the hybrid families do.
RUN_ON_A_CPU = {
    "vllm": ["glm4_moe", "gpt_oss", "llama", "mixtral", "olmo3", "qwen3", "qwen3_moe"],
    "sglang": ["glm4_moe", "llama", "qwen3", "qwen3_moe"],
}
# The engine computes these otherwise than Transformers. The values are the config fields that it needs to start.
DIFFERENT = {("vllm", "lfm2"): {"conv_dim": 128, "block_dim": 128, "block_ff_dim": 128}, ("sglang", "olmo3"): {}}


@cache
def list_architectures(engine):
    files, pattern = REGISTRIES[engine]
    sources = (file.read_text() for file in ROOT.glob(f".venv-{engine}/lib/*/site-packages/{files}"))
    return {name for source in sources for name in re.findall(pattern, source, re.MULTILINE)}


@pytest.mark.parametrize("family", only(["olmo3"], FAMILIES))
def test_megatron_has_the_gradient_of_transformers_or_refuses(local_pool, model_path, tmp_path, table, family):
    path, batch = model_path(family), parity.ragged_batch()
    if reason := megatron_unsupported_reason(transformers.AutoConfig.from_pretrained(path)):
        with pytest.raises(ConfigError, match=re.escape(reason)):
            Run(tmp_path, path).train("actor.strategy=megatron")
    else:
        actor = parity.build(local_pool, path, strategy="megatron")
        parity.assert_gradient(parity.hf_gradient(path, batch), actor, batch, parity.grpo_loss(), tmp_path)
    table.record(family, "Megatron", not reason)


@pytest.mark.engines
@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", engines.REAL)
@pytest.mark.parametrize("family", FAMILIES)
def test_an_engine_follows_the_trainer_or_lists_the_architecture(model_path, tmp_path, table, engine, family):
    if family in RUN_ON_A_CPU[engine]:
        run = Run(tmp_path, model_path(family, **engines.WIDE))
        run.train(*engines.settings(engine), "trainer.total_training_steps=2", "trainer.save_freq=1")
        assert_engine_sampled_from(oracle.load(run.model), run.samples(1))
        assert_engine_sampled_from(oracle.load(run.role(1) / "huggingface"), run.samples(2))
        table.record(family, COLUMNS[engine], "yes")
    elif (engine, family) in DIFFERENT:
        run = Run(tmp_path, model_path(family, **engines.WIDE, **DIFFERENT[engine, family]))
        with pytest.raises(WorkerError, match="disagrees with the actor"):
            run.train(*engines.settings(engine))
        table.record(family, COLUMNS[engine], "differs")
    else:
        [architecture] = transformers.AutoConfig.from_pretrained(model_path(family)).architectures
        table.record(family, COLUMNS[engine], "not run" if architecture in list_architectures(engine) else "no")
