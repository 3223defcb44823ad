"""Episodes against a scripted policy, with a byte-level tokenizer."""

import asyncio
import json
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.runs import skip_without_extras
from verl_like import load_config
from verl_like.agents.conversation import Conversation, EpisodeContext
from verl_like.agents.registry import AgentRegistry
from verl_like.chat.images import ImageStore
from verl_like.chat.template import ChatTemplate
from verl_like.data.location import RowLocation
from verl_like.data.rows import Row
from verl_like.rollout.requests import Generation, SamplingParams
from verl_like.tracking.recoveries import Recoveries

AGENTS = Path(__file__).with_name("agents.py")
# As Qwen3's, it drops the reasoning of earlier turns.
CHATML = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(template=CHATML):
    core = Tokenizer(models.BPE({byte: at for at, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>", "<|python_tag|>"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def call(tool, **arguments):
    """Write a tool call in the Hermes format."""
    return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"


def tools(*names):
    """Build the override that loads these tools from agents.py."""
    return f"rollout.multi_turn.tools={json.dumps([f'{AGENTS}:{name}' for name in names])}"


def play(directory, scripts, *overrides, room=2000, template=CHATML, extra_info=None, **row_fields):
    """Run one episode for each script, all at once. A script lists the policy's turns. Returns the conversations.

    `template` is a template's source or a ChatTemplate. A turn is its text, or that and its stop token.
    """
    skip_without_extras(overrides)
    chat = ChatTemplate(byte_tokenizer(template), {}) if isinstance(template, str) else template
    config, tokenizer = load_config(overrides).rollout, chat.tokenizer
    agent_registry = AgentRegistry(config)
    row = Row(RowLocation("file", 0), "go", "source", None, extra_info or {}, **row_fields)
    agent_registry.check(row)
    agent_registry.check_template(chat)
    rendered = chat.with_options(row.template_options).render(row.prompt, agent_registry.get_tool_schemas(row))
    prompt = tuple(chat.encode_prompts([rendered])[0])
    episode_context = EpisodeContext(chat, config.multi_turn, ImageStore(directory), 10**5)

    def converse(script):
        turns = iter(script)

        async def generate(context, params):
            conversation.contexts.append(tokenizer.decode(context))
            turn = next(turns)
            ids = tokenizer.encode(turn + tokenizer.eos_token if isinstance(turn, str) else "".join(turn))
            kept = ids[: params.max_tokens]
            return Generation(kept, [-1.0] * len(kept), "stop" if kept == ids else "length", 0)

        params = SamplingParams(room, stop_ids=chat.stop_ids, stop=tuple(config.stop))
        conversation = Conversation(episode_context, row, prompt, generate, params)
        conversation.contexts = []
        return conversation

    async def together():
        agent_registry.start(directory, Recoveries())
        try:
            await asyncio.wait_for(asyncio.gather(*map(agent_registry.run_episode, conversations)), 120)
        finally:
            await agent_registry.close()

    conversations = list(map(converse, scripts))
    asyncio.run(together())
    return conversations


def replies(conversation):
    """List the content of the messages that replied to the policy."""
    return [message["content"] for message in conversation.last_branch.messages[1:] if message["role"] != "assistant"]


def said(conversation, branch, by_the_model):
    """Decode the tokens of a branch's trajectory that the policy sampled, or else those that it only read."""
    trajectory = branch.trajectory
    ids = [
        token
        for token, is_sampled in zip(trajectory.token_ids, trajectory.mask, strict=True)
        if is_sampled == by_the_model
    ]
    return conversation.template.decode(ids, special=True)
