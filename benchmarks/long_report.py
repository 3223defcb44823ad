"""Measure the size of a long run's report, and the time that Chromium takes to draw it."""

import argparse
import json
import random
import shutil
import statistics
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from step_time import processor

from verl_like.tracking.metrics import read_step_records
from verl_like.tracking.report import write_report
from verl_like.tracking.store import TrackingStore


def write_long_run(run: Path, target: Path, steps: int) -> None:
    """Fake a long run in `target`: every metric of `run` as noise at every step, and samples of the largest size."""
    names = {name for line in read_step_records(run / "metrics.jsonl") for name in line}
    noise = random.Random(0)
    lines = ({name: noise.random() for name in sorted(names)} | {"step": step} for step in range(1, steps + 1))
    (target / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    shutil.copy(run / "config.yaml", target)
    sample = {"tokens": [" word"] * 750, "mask": [1] * 750, "log_probs": [-1.23] * 750, "advantages": [0.12] * 750}
    groups = [{"group": 0, "prompt": "word " * 800, "truth": "1", "samples": [sample | {"facts": {}}] * 8}]
    store = TrackingStore(target)
    store.begin(0)
    for step in (1, *range(128, steps, 128), steps):
        store.add_samples(step, groups)


def seconds_to_draw(report: Path, chromium: str) -> float:
    """Time a new browser from the start of loading until every chart, sample and key is on the page."""
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium, args=offline) as browser:
        page = browser.new_page()
        page.goto(report.as_uri())
        return float(page.wait_for_selector("body[data-ready]").get_attribute("data-ready")) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="any run directory, for the names of its metrics")
    parser.add_argument("--steps", type=int, default=10_000)
    options = parser.parse_args()
    if not (chromium := shutil.which("chromium")) or not (options.run / "metrics.jsonl").is_file():
        parser.error("it needs chromium on the PATH, and a run directory")
    with tempfile.TemporaryDirectory() as scratch:
        write_long_run(options.run, Path(scratch), options.steps)
        write_report([Path(scratch)], report := Path(scratch, "report.html"))
        size, times = report.stat().st_size, [seconds_to_draw(report, chromium) for _ in range(5)]
    timing = f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"
    print(f"{processor()}\n\n{options.steps} steps: {size / 1e6:.1f} MB, drawn in {timing}")


if __name__ == "__main__":
    main()
