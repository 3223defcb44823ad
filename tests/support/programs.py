"""Agents written with the real clients and frameworks, loaded by path as a user's would be.

Each program runs the agent that its row's `ground_truth` names, and writes down the requests that the client sent.
"""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

TURNS = 3
TOOLS = ("echo", "ask_helper", "transfer_to_helper")  # Each is `echo`, except in the Agents SDK.
PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}}


class Transcript:
    """The bodies of an episode's requests, taken from its HTTP client."""

    def __init__(self):
        self.requests = []

    def record(self, request):
        self.requests.append({"path": request.url.path, "body": json.loads(request.content)})

    async def record_async(self, request):
        self.record(request)

    def save(self, directory, agent, seed):
        """Write the requests to a file, and return a score that differs between episodes."""
        score = zlib.crc32(str(seed).encode()) % 1024 / 1024
        episode = {"agent": agent, "score": score, "requests": self.requests}
        Path(directory, f"{seed}.json").write_text(json.dumps(episode))
        return score


def echo(input: str) -> str:
    """Say it back.

    Args:
        input: What to say.
    """
    return f"heard {input}"


def user(text):
    return {"role": "user", "content": text}


def chat_completions(client, messages, stream=False):
    tools = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in TOOLS]
    for _ in range(TURNS):
        if stream:
            with client.chat.completions.stream(model="any", messages=messages, tools=tools) as events:
                reply = events.get_final_completion()
        else:
            reply = client.chat.completions.create(model="any", messages=messages, tools=tools)
        message = reply.choices[0].message
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": echo(call.function.arguments)}
            for call in message.tool_calls or ()
        ]
        messages = [*messages, message, *(results or [user("again")])]
    return messages


def responses(client, items, stream=False):
    request = {"model": "any", "instructions": "Be brief."}
    request["tools"] = [{"type": "function", "name": name, "parameters": PARAMETERS} for name in TOOLS]
    for _ in range(TURNS):
        if stream:
            with client.responses.stream(input=items, **request) as events:
                reply = events.get_final_response()
        else:
            reply = client.responses.create(input=items, **request)
        results = [
            {"type": "function_call_output", "call_id": item.call_id, "output": echo(item.arguments)}
            for item in reply.output
            if item.type == "function_call"
        ]
        items = [*items, *reply.output, *(results or [user("again")])]


def anthropic_messages(client, messages, stream=False):
    request = {"model": "any", "system": "Be brief.", "max_tokens": 1024}
    request["tools"] = [{"name": name, "input_schema": PARAMETERS} for name in TOOLS]
    for _ in range(TURNS):
        if stream:
            with client.messages.stream(messages=messages, **request) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(messages=messages, **request)
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": echo(json.dumps(block.input))}
            for block in reply.content
            if block.type == "tool_use"
        ]
        messages = [*messages, {"role": "assistant", "content": reply.content}, user(results or "again")]


def ask(client, messages, **options):
    text = client.chat.completions.create(model="any", messages=messages, **options).choices[0].message.content
    return {"role": "assistant", "content": text or ""}


def rewriting(client, messages):
    """It edits a question, then one of the policy's answers, and at last compacts the history."""
    first = ask(client, messages)
    second = ask(client, [*messages, first, user("why")])
    ask(client, [*messages, first, user("how"), second, user("and")])
    ask(client, [*messages, first | {"content": f"Not {first['content']}"}, user("why"), second, user("and")])
    ask(client, [user(f"So far: {first['content']} {second['content']}")])


def retrying(client, messages):
    """It asks each question twice. It keeps the first answer to one, and the second answer to the next."""
    for kept in (0, 1):
        answers = [ask(client, messages, max_tokens=3) for _ in range(2)]
        messages = [*messages, answers[kept], user("again")]
    ask(client, messages)


def delegating(client, messages):
    """Three sub-agents with tools go on from its plan at once, two of them with the same request."""
    history = [*messages, ask(client, messages)]
    with ThreadPoolExecutor(3) as threads:
        parts = [[*history, user(f"Do the {part} part.")] for part in ("first", "first", "second")]
        reports = [each[-1]["content"] for each in threads.map(partial(chat_completions, client), parts)]
    ask(client, [*history, user(f"They said: {reports}")])


CLIENT_AGENTS = {
    "chat": chat_completions,
    "chat, streamed": partial(chat_completions, stream=True),
    "responses": responses,
    "responses, streamed": partial(responses, stream=True),
    "anthropic": anthropic_messages,
    "anthropic, streamed": partial(anthropic_messages, stream=True),
    "rewriting": rewriting,
    "retrying": retrying,
    "delegating": delegating,
}


def clients(base_url, api_key, messages, ground_truth, extra_info, seed):
    import anthropic
    import openai

    transcript, is_anthropic = Transcript(), "anthropic" in ground_truth
    library, client_class = (anthropic, anthropic.Anthropic) if is_anthropic else (openai, openai.OpenAI)
    http_client = library.DefaultHttpxClient(event_hooks={"request": [transcript.record]})
    with client_class(base_url=base_url, api_key=api_key, http_client=http_client) as client:
        CLIENT_AGENTS[ground_truth](client, messages)
    return transcript.save(extra_info["transcripts"], ground_truth, seed)


async def agents_sdk(base_url, api_key, messages, ground_truth, extra_info, seed):
    """An agent with a tool, which may also call a second agent or hand off to it."""
    import openai
    from agents import Agent, MaxTurnsExceeded, OpenAIProvider, RunConfig, Runner, function_tool

    transcript = Transcript()
    http_client = openai.DefaultAsyncHttpxClient(event_hooks={"request": [transcript.record_async]})
    helper = Agent(name="helper", instructions="You help.", tools=[function_tool(echo)])
    tools = [function_tool(echo), helper.as_tool("ask_helper", "Ask the helper.", max_turns=2)]
    agent = Agent(name="lead", instructions="You lead.", tools=tools, handoffs=[helper])
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http_client) as client:
        provider = OpenAIProvider(openai_client=client, use_responses="responses" in ground_truth)
        config = RunConfig(model_provider=provider, tracing_disabled=True)
        with suppress(MaxTurnsExceeded):
            if "streamed" in ground_truth:
                async for _ in Runner.run_streamed(agent, messages, max_turns=TURNS, run_config=config).stream_events():
                    pass
            else:
                await Runner.run(agent, messages, max_turns=TURNS, run_config=config)
    return transcript.save(extra_info["transcripts"], ground_truth, seed)


def smolagents_agent(base_url, api_key, messages, ground_truth, extra_info, seed):
    """One of smolagents' two agents, with its own prompts."""
    import openai
    import smolagents

    class Echo(smolagents.Tool):
        def __init__(self, name):
            super().__init__()
            self.name, self.description, self.output_type = name, "Say it back.", "string"
            self.inputs = {"input": {"type": "string", "description": "What to say.", "nullable": True}}

        def forward(self, input=None):
            return echo(input)

    transcript = Transcript()
    with openai.DefaultHttpxClient(event_hooks={"request": [transcript.record]}) as http_client:
        model = smolagents.OpenAIModel("any", base_url, api_key, client_kwargs={"http_client": http_client})
        agent_class = getattr(smolagents, ground_truth)
        agent = agent_class(list(map(Echo, TOOLS)), model, max_steps=2, verbosity_level=smolagents.LogLevel.OFF)
        agent.run(messages[-1]["content"])
    return transcript.save(extra_info["transcripts"], ground_truth, seed)
