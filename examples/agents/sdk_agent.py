"""An OpenAI Agents SDK agent with a calculator. `python calculator_program.py sdk` trains it."""

from collections import Counter
from typing import Any

from agents import Agent, MaxTurnsExceeded, OpenAIProvider, RunConfig, RunContextWrapper, Runner, function_tool
from arithmetic import evaluate, states
from openai import AsyncOpenAI


@function_tool
def calculator(run: RunContextWrapper[Counter[str]], expression: str) -> str:
    """Add, subtract or multiply two whole numbers.

    Args:
        expression: Such as 12 * 34
    """
    run.context["calculations"] += 1
    return evaluate(expression)


agent = Agent(name="Solver", instructions="Use the calculator.", tools=[calculator])


async def solve(base_url: str, api_key: str, messages: list[dict[str, Any]], ground_truth: int) -> dict[str, float]:
    """Run the agent on one problem. Returns its score, and how often the tool ran."""
    counts = Counter[str]()
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        # With tracing, the SDK would upload each conversation to OpenAI.
        config = RunConfig(model_provider=OpenAIProvider(openai_client=client), tracing_disabled=True)
        try:
            result = await Runner.run(agent, messages[-1]["content"], context=counts, max_turns=2, run_config=config)
            answer = result.final_output
        except MaxTurnsExceeded:  # The model's fault, so it scores 0. An exception would leave the sample unscored.
            answer = ""
    return {"score": states(answer, ground_truth), "calculations": counts["calculations"]}
