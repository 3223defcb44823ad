"""Train SmolLM2-135M on the quickstart's task with each preset, and fail if one does not improve on validation."""

import argparse
import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from step_time import processor

from verl_like.config.presets import PRESETS
from verl_like.output import atomic_write, never_replace

ACCURACY = "val-core/arithmetic/acc/mean@1"
MIN_GAIN = 0.1  # Over twice the standard error of 141 questions.


def train(directory: Path, overrides: list[str], jobs: int = 1) -> list[dict[str, float]]:
    """Run the quickstart with overrides, and return its metrics by step, or an empty list if it failed."""
    settings = ["trainer.launcher=local", "trainer.save_freq=-1", "trainer.resume_mode=disable", *overrides]
    command = [
        sys.executable,
        "-m",
        "main_ppo",
        "--config-name",
        "quickstart",
        f"trainer.default_local_dir={directory}",
    ]
    threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // jobs, 1))} if jobs > 1 else {}
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "log").open("a") as log:
        if subprocess.run([*command, *settings], stdout=log, stderr=log, env=os.environ | threads).returncode:
            return []
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def plot(runs: dict[str, list[dict[str, float]]], path: Path) -> None:
    """Plot each preset's training score and validation accuracy in a panel of its own."""
    from matplotlib.figure import Figure

    columns = min(len(runs), 6)
    rows = math.ceil(len(runs) / columns)
    figure = Figure(figsize=(max(1.9 * columns, 6), 1.7 * rows + 0.7), layout="constrained")
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).flat
    for panel, (preset, lines) in zip(panels, runs.items(), strict=False):
        for name, style, label in (
            ("critic/score/mean", "-", "score of the trained samples"),
            (ACCURACY, "o:", "validation accuracy"),
        ):
            points = [(line["step"], line[name]) for line in lines if name in line]
            panel.plot(*zip(*points, strict=True), style, label=label)
        panel.set_title(preset, fontsize=10)
        panel.grid(alpha=0.3)
    figure.supxlabel("step", fontsize=10)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    with atomic_write(path, never_replace) as new:
        figure.savefig(new, dpi=90, format="png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--output", type=Path, default=Path("outputs/convergence"), help="for the runs and the plot")
    parser.add_argument("--overrides", nargs="+", default=[], metavar="key=value")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, which share the cores; about 6 GB each")
    options = parser.parse_args()

    # Every preset starts from the same model, so one validation serves them all.
    start = train(options.output / "start", ["trainer.val_only=true", *options.overrides])
    if not start:
        sys.exit((options.output / "start/log").read_text())
    settings = [f"trainer.{key}={options.steps}" for key in ("total_training_steps", "test_freq")]
    settings += ["trainer.val_before_train=false", *options.overrides]

    def run(preset: str) -> list[dict[str, float]]:
        return train(options.output / preset, [f"algorithm={preset}", *settings], options.jobs)

    print(f"{options.steps} steps on {processor()}, from a validation accuracy of {start[0][ACCURACY]:.2f}\n")
    print("| preset | validation accuracy | response tokens in the last step |\n|---|---|---|")
    runs, failed = {}, []
    with ThreadPoolExecutor(options.jobs) as pool:
        for preset, lines in zip(options.presets, pool.map(run, options.presets), strict=True):
            if lines:
                runs[preset] = start + lines
                print(
                    f"| `{preset}` | {lines[-1][ACCURACY]:.2f} | {lines[-1]['response_length/mean']:.0f} |", flush=True
                )
            if not lines or lines[-1][ACCURACY] < start[0][ACCURACY] + MIN_GAIN:
                failed.append(preset)
    if runs:
        plot(runs, options.output / "convergence.png")
    if failed:
        sys.exit(f"Stopped, or gained less than {MIN_GAIN}: {', '.join(failed)}. Their logs are in {options.output}.")


if __name__ == "__main__":
    main()
