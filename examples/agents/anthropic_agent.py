"""A command that answers the question on its standard input. `python calculator_program.py anthropic` trains it.

Anthropic's client finds the address and the key in the environment.
"""

import sys

from anthropic import Anthropic
from arithmetic import evaluate

CALCULATOR = {
    "name": "calculator",
    "description": "Add, subtract or multiply two whole numbers.",
    "input_schema": {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]},
}


def answer(question: str, max_turns: int = 2) -> str:
    """Ask the model, and run the calculator for it until it answers."""
    client, messages = Anthropic(), [{"role": "user", "content": question}]
    for _ in range(max_turns):
        reply = client.messages.create(
            model="policy", system="Use the calculator.", messages=messages, tools=[CALCULATOR], max_tokens=48
        )
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": evaluate(str(block.input.get("expression")))}
            for block in reply.content
            if block.type == "tool_use"
        ]
        if not results:
            break
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    return "".join(block.text for block in reply.content if block.type == "text")


if __name__ == "__main__":
    print(answer(sys.stdin.read().strip()))
