"""SmolLM2 learns to use the calculator on word problems. Further arguments are overrides.

A short SFT warm start shows it how a tool call is written, in one response out of three. The others state the result
outright, which this model cannot get right. GRPO then learns that calling the tool pays.
"""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

from verl_like import main
from verl_like.output import write_generated

DIRECTORY = Path("checkpoints/examples/calculator")
SYSTEM = {"role": "system", "content": "Use the calculator."}
STORIES = {
    "+": ["A farm has {} hens and buys {} more. How many now?", "{} adults and {} children came. How many people?"],
    "-": ["A shop had {} eggs and sold {}. How many are left?", "Of {} seats, {} are taken. How many are free?"],
    "*": ["A box holds {} nails. How many are in {} boxes?", "A bike costs {} dollars. What do {} bikes cost?"],
}


def problem(rng: random.Random) -> dict[str, Any]:
    """Generate one word problem. `messages` is for the warm start, and the other columns are for GRPO."""
    first, sign, second = rng.randint(100, 999), rng.choice("+-*"), rng.randint(11, 99)
    answer = {"+": first + second, "-": first - second, "*": first * second}[sign]
    prompt = [SYSTEM, {"role": "user", "content": rng.choice(STORIES[sign]).format(first, second)}]
    call = json.dumps({"name": "calculator", "arguments": {"expression": f"{first} {sign} {second}"}})
    turns = []
    if rng.random() < 1 / 3:
        turns += [("assistant", f"<tool_call>{call}</tool_call>"), ("tool", str(answer))]
    turns.append(("assistant", f"It is {answer}."))
    messages = prompt + [{"role": role, "content": text} for role, text in turns]
    return {"data_source": "stories", "prompt": prompt, "reward_model": {"ground_truth": answer}, "messages": messages}


def compute_score(messages: list[dict[str, str]], ground_truth: int) -> bool:
    """Check the last number of the last turn, so that the model must state the result itself."""
    return re.findall(r"-?\d+", messages[-1]["content"])[-1:] == [str(ground_truth)]


def run(name: str, *agent: str) -> None:
    """Write the data, run the warm start once, and train by GRPO with the `agent` overrides."""
    rng = random.Random(0)
    rows = list({json.dumps(row["prompt"]): row for row in (problem(rng) for _ in range(600))}.values())
    for split, part in (("test", rows[:48]), ("warm_start", rows[48:288]), ("train", rows[288:])):
        write_generated(DIRECTORY / f"{split}.json", json.dumps(part))

    if not (warm := DIRECTORY / "warm_start/final_model").exists():
        settings = f"""algorithm=sft model.path=HuggingFaceTB/SmolLM2-135M-Instruct actor.optim.lr=1e-4
            data.train_files={DIRECTORY}/warm_start.json data.train_batch_size=8 trainer.total_epochs=1
            trainer.save_freq=-1 trainer.default_local_dir={warm.parent}"""
        main(arguments=settings.split())

    settings = f"""algorithm=grpo model.path={warm} actor.optim.lr=1e-5 rollout.n=4
        data.train_files={DIRECTORY}/train.json data.val_files={DIRECTORY}/test.json data.train_batch_size=6
        data.max_prompt_length=64 data.max_response_length=72 rollout.multi_turn.max_assistant_turns=2
        trainer.total_training_steps=8 trainer.test_freq=8 trainer.log_val_generations=2
        trainer.default_local_dir={DIRECTORY / name}"""
    main(arguments=[*settings.split(), f"reward.custom_reward_function.path={__file__}", *agent, *sys.argv[1:]])


if __name__ == "__main__":
    run("tools", "rollout.multi_turn.tools=calculator")
