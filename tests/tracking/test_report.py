"""The run report, report.html, as Chromium renders it."""

import json
import random
import shutil
from dataclasses import replace

import pytest

from tests.support import tiny
from tests.support.episodes import CALLS, LONG, TEMPLATE
from tests.support.runs import Run, read_lines, row, write_lines
from tests.support.scripted import tools
from verl_like.cli import commands
from verl_like.tracking.store import TrackingStore
from verl_like.tracking.sweep_record import RunRecord, SweepRecord

HOSTILE = '</script><img src=x onerror="document.title=1"><!--'
NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One with tools, whose model, data and names are hostile, and a plain one."""
    root = tmp_path_factory.mktemp("runs")
    model = tiny.save_model(root / "model", "llama", template=TEMPLATE, words=(*CALLS, HOSTILE))
    rows = [row(word, data_source=HOSTILE, reward_model={"ground_truth": HOSTILE}) for word in ("a", "ox", "hen", "b")]
    data = write_lines(root / "rows.jsonl", rows)
    settings = [f"data.train_files={data}", f"data.val_files={data}", "trainer.test_freq=2", "trainer.save_freq=-1"]
    first = Run(root / "with tools", model).train(tools("echo"), *LONG, *settings, "trainer.total_training_steps=3")
    second = replace(first, directory=root / "short")
    return first, second.train(*settings, "trainer.total_training_steps=6", "data.max_response_length=2")


@pytest.fixture
def open_page():
    """Every page that it opens must end with no error, and with no request but for itself."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    sync_playwright = pytest.importorskip("playwright.sync_api").sync_playwright

    errors = []
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium, args=NO_NETWORK) as browser:

        def open_in_browser(path, width=1300):
            page = browser.new_page(viewport={"width": width, "height": 900})
            page.on("console", lambda message: message.type == "error" and errors.append(message.text))
            page.on("pageerror", lambda error: errors.append(error))
            page.on("request", lambda request: request.url != path.as_uri() and errors.append(request.url))
            page.goto(path.as_uri())
            page.wait_for_selector("body[data-ready]")
            return page

        yield open_in_browser
    assert errors == []


def plotted_values(page, title):
    chart = page.locator(".card", has=page.get_by_role("heading", name=title, exact=True)).locator(".chart")
    assert chart.locator("path.js-line").count() > 0
    return chart.evaluate("place => place.data.map(trace => trace.y)")


@pytest.mark.cluster
def test_a_run_leaves_a_report_whose_charts_and_filters_work(runs, open_page):
    run = runs[0]
    page = open_page(run.directory / "report.html")
    scores = [run.metrics[step]["critic/score/mean"] for step in (1, 2, 3)]
    assert plotted_values(page, "Reward") == [pytest.approx(scores, rel=1e-3)]
    assert all(
        plotted_values(page, title) for title in ("Validation", "Response length", "Entropy", "KL", "Gradient norm")
    )
    assert page.locator("#phases .bars .point").count() >= 4

    page.select_option("#step", "1")
    samples, decode = run.samples(1), tiny.transformers.AutoTokenizer.from_pretrained(run.model).decode
    texts = [decode(sample["response_ids"]) for sample in samples]
    assert page.locator(".sample .text").all_text_contents() == texts
    assert page.locator(".sample .reply").count() == sum(sample["response_mask"].count(0) for sample in samples) > 0
    assert any(HOSTILE in text for text in texts) and page.get_by_text(f"Ground truth: {HOSTILE}").count() == 4
    assert page.locator("img").count() == 0 and page.title() == "with tools"

    page.fill("#search", "ONERROR")
    assert page.locator(".sample .text").all_text_contents() == [text for text in texts if HOSTILE in text]
    page.fill("#search", "")
    page.select_option("#group", "2")
    page.select_option("#shade", "advantages")
    colours = page.locator(".sample .text > span:first-child").evaluate_all("all => all.map(s => s.style.background)")
    assert ["26, 170" in each for each in colours] == [s["advantages"][0] > 0 for s in samples if s["group"] == 2]
    page.fill("#key", "actor.optim.lr")
    assert page.locator("#settings tr").nth(1).inner_text().split() == ["actor.optim.lr", "0.01"]


@pytest.mark.cluster
def test_two_runs_side_by_side_on_a_narrow_screen(runs, open_page, tmp_path):
    TrackingStore(runs[1].directory).add_recoveries([{"step": 2, "cause": HOSTILE, "remedy": "Restarting"}])
    commands.run_report([*(str(run.directory) for run in runs), "-o", str(tmp_path / "both.html")])
    page = open_page(tmp_path / "both.html", width=380)
    assert list(map(len, plotted_values(page, "Reward"))) == [3, 6]
    assert "Most responses are truncated (short, step 5)" in page.inner_text("#findings")
    assert page.inner_text("#findings").count("4 of 4 validation prompts are also in the training data") == 1
    assert HOSTILE in page.inner_text("#recovery-list") and page.locator("img").count() == 0
    settings = page.inner_text("#settings")
    assert "data.max_response_length" in settings and "model.path" not in settings
    page.select_option("#run", "1")
    assert page.locator("#step option").count() == 6
    assert page.evaluate("document.documentElement.scrollWidth") == 380


@pytest.mark.cluster
def test_a_sweep_of_runs_with_no_actor_shows_each_stream_role_and_reward_function(open_page, tmp_path):
    names = ["proposer/critic/score/mean", "solver/critic/score/mean", "proposer/pg_loss", "solver/reward/brief/mean"]
    for seed in (1, 2):
        (directory := tmp_path / f"seed-{seed}").mkdir()
        (directory / "config.yaml").write_text(f"trainer: {{seed: {seed}, nnodes: 1}}")
        lines = [{"step": step, "epoch": 0, **dict.fromkeys(names, seed * step)} for step in (1, 2)]
        write_lines(directory / "metrics.jsonl", lines)
    (store := TrackingStore(tmp_path / "seed-1")).begin(0)
    sample = {"tokens": ["a"], "mask": [1], "facts": {}}
    store.add_samples(1, [{"group": 0, "stream": "solver", "prompt": "", "truth": None, "samples": [sample]}])
    records = [RunRecord(f"seed-{seed}", f"seed={seed}", {}, "finished") for seed in (1, 2)]
    SweepRecord(runs=[*records, RunRecord("absent", HOSTILE, {}, "failed", HOSTILE)]).write(tmp_path)
    commands.run_report([str(tmp_path)])
    page = open_page(tmp_path / "report.html")
    for title in (*names[:2], "Loss, by role", "Reward, by function"):
        assert plotted_values(page, title) == [[1, 2], [2, 4]]
    assert page.locator("#summary tr").nth(2).inner_text().split()[:5] == ["seed=2", "finished", "2", "4", "4"]
    assert page.inner_text("#findings").count(HOSTILE) == 2 and page.locator("img").count() == 0
    assert page.inner_text("#settings").split() == ["key", "seed=1", "seed=2", "trainer.seed", "1", "2"]
    assert page.inner_text(".group h3") == "Group 0 (solver)" and page.title() == tmp_path.name


@pytest.mark.exhaustive
@pytest.mark.cluster
def test_ten_thousand_steps_stay_under_ten_megabytes(runs, open_page, tmp_path):
    line, notes, noise = read_lines(runs[0].directory / "metrics.jsonl")[2], TrackingStore(tmp_path), random.Random(0)
    shutil.copy(runs[0].directory / "config.yaml", tmp_path)
    lines = ({name: noise.random() for name in line} | {"step": step} for step in range(1, 10_001))
    write_lines(tmp_path / "metrics.jsonl", lines)
    long = {"tokens": [" <word>"] * 750, "mask": [1] * 750, "log_probs": [-1.23] * 750, "advantages": [0.123] * 750}
    groups = [{"group": 0, "prompt": "a" * 4000, "truth": "1", "samples": [long | {"facts": {}}] * 8}]
    notes.begin(0)
    for step in [1, *range(128, 10_000, 128), 10_000]:
        notes.add_samples(step, groups)
    assert 16 < len(notes.sample_files()) < 35
    commands.run_report([str(tmp_path)])
    assert (tmp_path / "report.html").stat().st_size < 10**7
    assert open_page(tmp_path / "report.html").input_value("#step") == "10000"


def test_a_directory_that_is_no_run_is_refused_and_a_torn_line_is_skipped(runs, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        commands.run_report([str(tmp_path)])
    assert "is not a run directory" in capsys.readouterr().err
    shutil.copy(runs[0].directory / "config.yaml", tmp_path)
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 7, "a": 1, "b": None, "c": "x"}) + '\n{"step": 8, "a')
    commands.run_report([str(tmp_path)])
    assert '"steps":7,' in (tmp_path / "report.html").read_text()
