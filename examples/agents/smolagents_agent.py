"""A smolagents CodeAgent. `python calculator_program.py smolagents` trains it.

smolagents runs the model's code in an interpreter of its own, which limits imports but is not a sandbox. For a model
that is more capable than this one, choose an `executor_type` that is.
"""

from typing import Any

from smolagents import CodeAgent, LogLevel, OpenAIModel

SYSTEM_PROMPT = "Answer in code."  # The default has about 2,000 tokens, which a laptop would be slow to train on.


def solve(base_url: str, api_key: str, messages: list[dict[str, Any]], ground_truth: int) -> dict[str, float]:
    """Run the agent on one problem. Returns its score, and whether its code gave the answer."""
    model = OpenAIModel("policy", api_base=base_url, api_key=api_key)
    agent = CodeAgent(tools=[], model=model, max_steps=1, verbosity_level=LogLevel.OFF)
    agent.prompt_templates["system_prompt"] = SYSTEM_PROMPT
    with model.client:
        result = agent.run(messages[-1]["content"], return_full_result=True)
    return {"score": str(result.output) == str(ground_truth), "answered_in_code": result.state == "success"}
