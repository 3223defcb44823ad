"""Counting the validation prompts that are also trained on."""

import io

from PIL import Image

from tests.support.runs import row, write_lines
from verl_like import load_config
from verl_like.config.sections.data import DataConfig
from verl_like.data.location import RowLocation
from verl_like.data.overlap import count_overlap, count_trained_prompts
from verl_like.data.rows import read_rows
from verl_like.data.supervised_formats import choose_parser
from verl_like.preflight.check import check
from verl_like.tracking.report.content import load_run_content


def read(records, kind="prompts"):
    config = DataConfig(kind=kind)
    located = [(RowLocation("rows", index), record) for index, record in enumerate(records)]
    return read_rows([located], config, parse=choose_parser(config))


def picture(colour):
    Image.new("RGB", (2, 2), colour).save(buffer := io.BytesIO(), "PNG")
    return [buffer.getvalue()]


def conversation(*texts):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}


def test_prompts_are_equal_but_for_case_and_spacing():
    training = read([row("A cat"), row("an ox")])
    assert count_overlap(read([{"prompt": " a\nCAT"}, row("a cat"), row("acat"), row("an ox.")]), training) == 2


def test_images_and_an_environments_tasks_tell_prompts_apart():
    for first, second in (
        (row("what", images=picture("red")), row("what", images=picture("blue"))),
        (row("go", agent_name="maze", extra_info={"seed": 1}), row("go", agent_name="maze", extra_info={"seed": 2})),
    ):
        assert count_overlap(read([first, second, second]), read([first])) == 1


def test_supervised_rows_are_compared_by_what_their_last_reply_answers():
    training = read([conversation("hi", "hello", "a cat", "purrs"), {"text": "an ox"}], "completions")
    same = [conversation("hi", "hello", "a cat", "sleeps"), {"text": "an ox"}]
    others = [conversation("hi", "hello", "a dog", "purrs"), {"text": "a hen"}]
    assert [count_overlap(read(rows, "completions"), training) for rows in (same, others)] == [2, 0]
    assert count_overlap(read(same[:1]), training) == 1


def test_a_runs_training_files_are_read_as_it_read_them(tmp_path):
    file = write_lines(tmp_path / "t.jsonl", [{"q": "a cat", "a": "purrs"}])
    keys = [f"data.train_files={file}", "data.prompt_key=q", "data.answer_key=a", "data.instruction=go on"]
    data = load_config(["algorithm=sft", "model.path=none", *keys]).data
    assert count_trained_prompts(read([row("a cat go on"), row("a dog go on")]), data) == 1


def test_check_the_log_and_the_report_count_them_and_the_run_goes_on(run, tmp_path):
    file = write_lines(tmp_path / "val.jsonl", map(row, ["Cat", "ox", "owl", "bee", "gnu", "blue  whale"]))
    settings = [f"data.val_files={file}"]
    sentence = "3 of 6 validation prompts are also in the training data"
    assert any(line.startswith(f"Warning: {sentence}") for line in check(load_config(run.overrides(*settings))))
    run.train(*settings)
    assert sentence in (run.directory / "logs/driver.log").read_text()
    assert '"overlap":{"num_trained":3,"num_prompts":6}' in (run.directory / "report.html").read_text()
    (run.directory / "tracking/overlap.json").unlink()
    assert load_run_content(run.directory, "older", 1)["overlap"] is None
