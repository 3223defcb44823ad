"""SmolLM2 learns to use the calculator on word problems. Further arguments are overrides.

A short SFT warm start shows it how a tool call is written, in one response out of three. The others state the result
outright, which this model cannot get right. GRPO then learns that calling the tool pays.
"""

import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from arithmetic import states

from verl_like import main
from verl_like.output import write_generated

DIRECTORY = Path("checkpoints/examples/calculator")
SYSTEM = "Use the calculator."
STORIES = {
    "+": ["A farm has {} hens and buys {} more. How many now?", "{} adults and {} children came. How many people?"],
    "-": ["A shop had {} eggs and sold {}. How many are left?", "Of {} seats, {} are taken. How many are free?"],
    "*": ["A box holds {} nails. How many are in {} boxes?", "A bike costs {} dollars. What do {} bikes cost?"],
}

Turns = list[tuple[str, str]]  # Each a role and its text.
Demonstrate = Callable[[str, str | None, int], Turns]


def demonstrate_call(question: str, expression: str | None, answer: int) -> Turns:
    """Write a conversation for the warm start. With no expression, the model states the answer outright."""
    turns = [("system", SYSTEM), ("user", question)]
    if expression:
        call = json.dumps({"name": "calculator", "arguments": {"expression": expression}})
        turns += [("assistant", f"<tool_call>{call}</tool_call>"), ("tool", str(answer))]
    return [*turns, ("assistant", f"It is {answer}.")]


def problem(rng: random.Random, demonstrate: Demonstrate) -> dict[str, Any]:
    """Generate one word problem. `messages` is for the warm start, and the other columns are for GRPO."""
    first, sign, second = rng.randint(100, 999), rng.choice("+-*"), rng.randint(11, 99)
    answer = {"+": first + second, "-": first - second, "*": first * second}[sign]
    question = rng.choice(STORIES[sign]).format(first, second)
    expression = f"{first} {sign} {second}" if rng.random() < 1 / 3 else None
    prompt = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    messages = [{"role": role, "content": text} for role, text in demonstrate(question, expression, answer)]
    return {"data_source": "stories", "prompt": prompt, "reward_model": {"ground_truth": answer}, "messages": messages}


def compute_score(messages: list[dict[str, str]], ground_truth: int) -> bool:
    """Check the last number of the last turn, so that the model must state the result itself."""
    return states(messages[-1]["content"], ground_truth)


def run(name: str, *agent: str, demonstrate: Demonstrate = demonstrate_call, directory: Path = DIRECTORY) -> None:
    """Write the data, run the warm start once, and train by GRPO with the `agent` overrides."""
    rng = random.Random(0)
    rows = list({json.dumps(row["prompt"]): row for row in (problem(rng, demonstrate) for _ in range(600))}.values())
    for split, part in (("test", rows[:48]), ("warm_start", rows[48:288]), ("train", rows[288:])):
        write_generated(directory / f"{split}.json", json.dumps(part))

    if not (warm := directory / "warm_start/final_model").exists():
        settings = f"""algorithm=sft model.path=HuggingFaceTB/SmolLM2-135M-Instruct actor.optim.lr=1e-4
            data.train_files={directory}/warm_start.json data.train_batch_size=8 trainer.total_epochs=1
            trainer.save_freq=-1 trainer.default_local_dir={warm.parent}"""
        main(arguments=settings.split())

    settings = f"""algorithm=grpo model.path={warm} actor.optim.lr=1e-5 rollout.n=4
        data.train_files={directory}/train.json data.val_files={directory}/test.json data.train_batch_size=6
        data.max_prompt_length=64 data.max_response_length=72 rollout.multi_turn.max_assistant_turns=2
        trainer.total_training_steps=8 trainer.test_freq=8 trainer.log_val_generations=2
        trainer.default_local_dir={directory / name}"""
    main(arguments=[*settings.split(), f"reward.custom_reward_function.path={__file__}", *agent, *sys.argv[1:]])


if __name__ == "__main__":
    run("tools", "rollout.multi_turn.tools=calculator")
