"""SmolVLM-256M learns to say in ten tokens what generated pictures show. Further arguments are overrides."""

import json
import random
import re
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

from verl_like import main

COLOURS, SHAPES = ("red", "green", "blue", "yellow", "purple", "black"), ("circle", "square", "triangle")
SETTINGS = """algorithm=grpo model.path=HuggingFaceTB/SmolVLM-256M-Instruct actor.optim.lr=1e-5 rollout.n=8
    actor.freeze_vision_tower=true +data.mm_processor_kwargs.do_image_splitting=false
    data.train_batch_size=3 data.max_prompt_length=128 data.max_response_length=10
    trainer.total_training_steps=14 trainer.test_freq=14 trainer.log_val_generations=4
    trainer.project_name=examples trainer.experiment_name=describe_pictures"""


def compute_score(solution_str: str, ground_truth: list[str]) -> float:
    """Compute the Jaccard overlap of the colours and shapes named with those shown, so that guessing gains little."""
    said = set(re.findall("|".join(COLOURS + SHAPES), solution_str.lower()))
    return len(said & set(ground_truth)) / len(said | set(ground_truth))


def write_rows(path: Path, count: int, rng: random.Random) -> None:
    with path.open("w") as file:
        for number in range(count):
            draw = ImageDraw.Draw(image := Image.new("RGB", (256, 256), "white"))
            colours, shapes = rng.sample(COLOURS, 2), rng.sample(SHAPES, 2)
            for x, colour, shape in zip((64, 192), colours, shapes, strict=True):
                place = x, rng.randint(64, 192), rng.randint(40, 56)
                draw.regular_polygon(place, {"circle": 90, "square": 4, "triangle": 3}[shape], fill=colour)
            image.save(path.with_name(name := f"{path.stem}_{number}.png"))
            row = {"prompt": "<image>What is in the picture?", "images": [name], "data_source": "shapes"}
            print(json.dumps(row | {"reward_model": {"ground_truth": colours + shapes}}), file=file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as data:
        write_rows(Path(data, "test.jsonl"), 24, rng := random.Random(0))
        write_rows(Path(data, "train.jsonl"), 200, rng)
        files = [f"data.train_files={data}/train.jsonl", f"data.val_files={data}/test.jsonl"]
        main(arguments=[*SETTINGS.split(), *files, f"reward.custom_reward_function.path={__file__}", *sys.argv[1:]])
