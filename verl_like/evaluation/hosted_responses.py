"""Samples a hosted model's responses, and scores them with the rewards of training. It loads no policy."""

import asyncio
import logging
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from verl_like.agents.conversation import Conversation, EpisodeContext
from verl_like.batch import Batch
from verl_like.chat.images import ImageStore
from verl_like.chat.messages import as_messages
from verl_like.chat.template import ChatTemplate
from verl_like.checkpoint.model_resolver import ModelResolver
from verl_like.config import Config, roles
from verl_like.config.keys import MAX_TOKENS
from verl_like.config.secrets import sanitize_text
from verl_like.config.sections.agents import SINGLE_TURN
from verl_like.data.prompts import Prompt
from verl_like.data.rows import Row
from verl_like.errors import ConfigError
from verl_like.evaluation.endpoint import HostedModel
from verl_like.evaluation.eval_model import EvalModel
from verl_like.evaluation.prompts import EvalPrompts
from verl_like.evaluation.responses import PromptResult, sample_in_batches
from verl_like.job.placement import world_size
from verl_like.job.resources import ClusterResources
from verl_like.rewards.group_function import GROUP_ARGUMENTS, Completion
from verl_like.rewards.mix import RewardMix
from verl_like.roles import Model
from verl_like.roles.specs import engine_spec, role_settings, role_source
from verl_like.rollout.requests import FinishReason, Generation, SamplingParams
from verl_like.rpc.http import ServiceError
from verl_like.sampling.samples import Sample, collate_samples
from verl_like.sampling.scoring import CallRewards, RewardManager, RewardModel
from verl_like.sampling.state import Draw
from verl_like.sampling.validation import score_failures
from verl_like.tracking.metrics import StepMetrics

logger = logging.getLogger(__name__)

_SEED_LIMIT = 2**31  # Some endpoints read a seed as a 32-bit integer.


def check_hosted_model(eval_config: Config, model: EvalModel, prompts: EvalPrompts) -> None:
    """Refuse what needs more than text in and text out, and then send the endpoint one request."""
    refusal = f"{model.key} is a hosted endpoint, which answers text with text in one turn"
    for row in prompts.rows:
        if (agent := prompts.agents.get_agent_name(row)) != SINGLE_TURN:
            raise ConfigError(f"{refusal}, and {row.location} has the agent {agent}. Give the model's weights.")
        if row.images or row.tools:
            raise ConfigError(
                f"{refusal}, and {row.location} has {'images' if row.images else 'tools'}. Give the model's weights."
            )
    for function in prompts.rewards.rule.per_group:
        if names := function.parameters.named & GROUP_ARGUMENTS - {"completions"}:
            raise ConfigError(f"{refusal}, and the reward {function.name} takes {min(names)}. Remove that parameter.")

    async def check() -> None:
        hosted = HostedModel(eval_config, model)
        try:
            await hosted.check()
        finally:
            await hosted.close()

    asyncio.run(check())


def sample_hosted_responses(eval_config: Config, model: EvalModel, prompts: EvalPrompts) -> Iterator[PromptResult]:
    """Yield each prompt's scored responses, as `sample_responses` does with `fail_fast`."""
    rows = prompts.rows
    if 0 < eval_config.data.val_max_samples < len(rows):
        rows = random.Random(eval_config.trainer.seed).sample(rows, eval_config.data.val_max_samples)
    hosted = HostedModel(eval_config, model)
    with _start_rewards(eval_config, prompts.rewards) as (rewards, loop):
        try:
            sampler = _HostedSampler(eval_config, hosted, rewards, loop)
            encoded = [Prompt(row, ()) for row in rows]
            yield from sample_in_batches(eval_config, encoded, rewards, sampler.sample, fail_fast=True)
        finally:
            loop.run_until_complete(hosted.close())


@contextmanager
def _start_rewards(config: Config, mix: RewardMix) -> Iterator[tuple[RewardManager, asyncio.AbstractEventLoop]]:
    """Start the reward functions, the judge and the reward model. Only the last needs a worker."""
    with ExitStack() as stack:
        resources, metrics, reward_model = stack.enter_context(closing(ClusterResources(config))), StepMetrics(), None
        if config.reward.reward_model.enable:
            reward_model = RewardModel(_load_scorer(config, resources, metrics), config.reward.reward_model.max_length)
        directory = Path(config.trainer.default_local_dir)
        rewards = RewardManager(config, mix, reward_model, directory=directory, recoveries=metrics.recoveries)
        stack.callback(lambda: resources.loop.run_until_complete(rewards.close()))
        resources.loop.run_until_complete(rewards.check_judge())
        yield rewards, resources.loop


def _load_scorer(config: Config, resources: ClusterResources, metrics: StepMetrics) -> Model:
    config = ModelResolver(config, Path(config.trainer.default_local_dir)).config
    role = roles.scorer(config)
    spec = engine_spec(
        config,
        role,
        role_source(config, role),
        world_size=world_size(config, role.pool, resources.platform),
        longest_sequence=config.data.max_prompt_length + config.data.max_response_length,
    )
    pool = resources.pool(role.pool)
    return Model.start(role.name, pool, spec, config=role_settings(config, role), total_steps=1, metrics=metrics)


class _HostedSampler:
    """Records each reply as an episode of one turn, so that it is scored exactly as a local model's is.

    An episode holds token ids, and the endpoint's are unknown. So its tokens here are the reply's bytes.
    """

    def __init__(
        self, config: Config, hosted: HostedModel, rewards: RewardManager, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._config, self._hosted, self._rewards, self._loop = config, hosted, rewards, loop
        self._tokenizer = _build_byte_tokenizer()
        no_images = ImageStore(Path(config.trainer.default_local_dir, "images_in_use"))
        template = ChatTemplate(self._tokenizer, {})
        self._context = EpisodeContext(template, config.rollout.multi_turn, no_images, MAX_TOKENS)
        self._params = SamplingParams(max_tokens=MAX_TOKENS, seed=config.trainer.seed)
        self._lengths: dict[tuple[int, int], int | None] = {}  # By the numbers of the prompt and the sample.

    def sample(self, prompts: Sequence[Prompt], first_index: int) -> Batch:
        """Return `eval.n` scored rows for each prompt, as `sample_validation` does."""
        rewards = self._rewards.select_rewards([prompt.row for prompt in prompts], None)
        draws = [
            Draw(prompt=prompt, number=index, seed_key=(index,), is_validation=True)
            for index, prompt in enumerate(prompts, first_index)
        ]

        async def run_groups() -> list[list[Sample]]:
            return await asyncio.gather(*(self._run_group(draw, rewards) for draw in draws))

        samples = [sample for group in self._loop.run_until_complete(run_groups()) for sample in group]
        scores = self._rewards.score_batch([(sample.conversation, sample.partial_scores) for sample in samples])
        if failures := [score.failure for score in scores if score.failure]:
            logger.warning("%s\n%d of %d samples failed; that was the first.", failures[0], len(failures), len(scores))
        batch = collate_samples(samples, scores)
        score_failures(
            batch,
            lambda row, size: self._loop.run_until_complete(self._rewards.score_empty_response(row, size)),
            [sample.draw.prompt.row for sample in samples],
            self._config.eval.n,
        )
        batch["reply_length"] = [self._lengths.pop((sample.draw.number, sample.index), None) for sample in samples]
        return batch

    async def _run_group(self, draw: Draw, rewards: CallRewards) -> list[Sample]:
        indices = range(self._config.eval.n)
        samples = await asyncio.gather(*(self._run_episode(draw, index, rewards) for index in indices))
        if rewards.rule.per_group and any(sample.partial_scores.rewards for sample in samples):
            row = draw.prompt.row
            completions = [_build_completion(row, sample.conversation.text) for sample in samples]
            scores = await self._rewards.score_group(rewards, row, completions, number=draw.number, has_baseline=False)
            for sample, by_function in zip(samples, scores, strict=True):
                sample.partial_scores.by_function |= by_function
        return samples

    async def _run_episode(self, draw: Draw, index: int, rewards: CallRewards) -> Sample:
        params = self._params.with_derived_seed(*draw.seed_key, index)
        conversation = Conversation(self._context, draw.prompt.row, (), partial(self._generate, draw, index), params)
        try:
            await conversation.generate_first_turn()
        except ServiceError as error:
            conversation.fail(sanitize_text(f"the request failed: {error}"))
        return Sample(
            draw=draw,
            index=index,
            temperature=self._config.rollout.val_kwargs.temperature or 0,
            conversation=conversation,
            partial_scores=await self._rewards.score_episode(conversation, rewards),
            awaits_score=False,
            generated_at=time.perf_counter(),
        )

    async def _generate(self, draw: Draw, index: int, _: Sequence[int], params: SamplingParams) -> Generation:
        reply = await self._hosted.ask(draw.prompt.row.messages, params.seed % _SEED_LIMIT)
        self._lengths[draw.number, index] = reply.num_tokens
        # JSON can spell half a surrogate pair, which is no text.
        token_ids = self._tokenizer.encode(reply.text.encode(errors="replace").decode(), add_special_tokens=False)
        finish_reason: FinishReason = "length" if reply.is_truncated else "stop"
        return Generation(token_ids=token_ids, log_probs=[0.0] * len(token_ids), finish_reason=finish_reason, version=0)


def _build_completion(row: Row, text: str) -> Completion:
    content = text if isinstance(row.prompt, str) else as_messages(text, "assistant")
    return Completion(content=content, token_ids=[])


def _build_byte_tokenizer() -> Any:
    """Build a tokenizer with a token for each byte, which decodes any text back as it was."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=False)
