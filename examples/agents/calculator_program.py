"""The task of calculator.py, solved by an agent that talks to the policy over HTTP and knows nothing of training.

The first argument chooses the agent: sdk, smolagents or anthropic. Further arguments are overrides.
"""

import json
import sys
from pathlib import Path

from calculator import Turns, run

HERE = Path(__file__).parent
KEY = "+rollout.agent.programs.solver"
AGENTS = {
    "sdk": f"{KEY}={HERE / 'sdk_agent.py'}:solve",
    "smolagents": f"{KEY}={HERE / 'smolagents_agent.py'}:solve",
    "anthropic": f"{KEY}.command={json.dumps([sys.executable, str(HERE / 'anthropic_agent.py')])}",
}


def demonstrate_code(question: str, expression: str | None, answer: int) -> Turns:
    """Write a conversation for the warm start of a CodeAgent, which calculates in Python and not by a tool call."""
    code = f"<code>final_answer({expression or answer})</code>"
    return [("system", "Answer in code."), ("user", f"New task:\n{question}"), ("assistant", code)]


if __name__ == "__main__":
    if len(sys.argv) < 2 or (name := sys.argv.pop(1)) not in AGENTS:
        sys.exit(__doc__)
    settings = [AGENTS[name], "trainer.total_training_steps=16"]
    if name == "smolagents":
        run(name, *settings, demonstrate=demonstrate_code, directory=Path("checkpoints/examples/calculator_code"))
    else:
        run(name, *settings)
