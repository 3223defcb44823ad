"""Each logger's output, read back with its own library, after a run that was stopped and resumed."""

import json
import subprocess
import sys
import threading
import time

import pytest

from verl_like.cli import main
from verl_like.tracking.loggers import queued

SCORE, VALIDATION = "critic/score/mean", "val-core/letters/acc/mean@1"


def train_and_resume(run, logger):
    """Step 3 is logged twice, since its checkpoint is lost."""
    settings = [f"trainer.logger=[{logger}]", f"data.val_files={run.directory}/data.jsonl", "trainer.save_freq=1"]
    settings += ["trainer.test_freq=1", "trainer.log_val_generations=2"]
    run.train(*settings, "trainer.total_training_steps=3")
    (run.role(3).parent / "job.json").unlink()
    run.train(*settings, "trainer.total_training_steps=4")
    assert run.metrics[4][f"logger/{logger}/dropped"] == 0
    return {name: {n: line[name] for n, line in run.metrics.items() if name in line} for name in (SCORE, VALIDATION)}


def test_tensorboard(run):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    expected = train_and_resume(run, "tensorboard")
    events = EventAccumulator(str(run.directory / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars(SCORE)] == [1, 2, 3, 4]
    assert {event.step: event.value for event in events.Scalars(SCORE)} == pytest.approx(expected[SCORE])
    assert events.Scalars(VALIDATION)[-1].value == pytest.approx(expected[VALIDATION][4])
    rows = json.loads(events.Tensors("samples/text_summary")[0].tensor_proto.string_val[0])
    assert [row["score"] for row in rows] == [sample["score"] for sample in run.samples(1)]


@pytest.mark.cluster
def test_wandb(run):
    pytest.importorskip("wandb")
    expected = train_and_resume(run, "wandb")
    files = sorted(run.directory.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    lines = []
    for file in files:
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
        for record in map(json.loads, subprocess.check_output(command, text=True).splitlines()):
            lines += [record["history"]["item"]] if record["type"] == "history" else []
    for name, values in expected.items():
        assert {line["step"]: line[name] for line in lines if name in line} == pytest.approx(values)
    [table] = files[0].parent.glob("files/media/table/samples_*.json")
    assert [row[-1] for row in json.loads(table.read_text())["data"]] == [each["score"] for each in run.samples(1)]


def test_mlflow(run):
    pytest.importorskip("mlflow")
    expected = train_and_resume(run, "mlflow")
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{run.directory}/mlflow/runs.db")
    experiment = client.get_experiment_by_name("verl_examples").experiment_id
    [found] = client.search_runs([experiment])
    assert (found.info.status, found.data.params["rollout.n"]) == ("FINISHED", "4")
    for name, values in expected.items():
        history = client.get_metric_history(found.info.run_id, name.replace("@", "_at_"))
        assert {point.step: point.value for point in history} == pytest.approx(values)
    table = client.load_table(experiment, "samples/step_1.json", [found.info.run_id])
    assert table["score"].tolist() == pytest.approx([sample["score"] for sample in run.samples(1)])


def test_a_stuck_a_failing_and_a_missing_logger_only_lose_their_own_steps(run, monkeypatch, caplog):
    release, real = threading.Event(), queued.open_logger

    class Stuck:
        def log(self, *_):
            release.wait()

        def close(self, _):
            pass

    class Failing(Stuck):
        def log(self, step, *_):
            assert step != 2, "the server is down"

    kinds = {"tensorboard": Stuck, "mlflow": Failing}
    monkeypatch.setitem(sys.modules, "verl_like.tracking.loggers.wandb", None)
    monkeypatch.setattr(queued, "open_logger", lambda name, info: kinds[name]() if name in kinds else real(name, info))
    monkeypatch.setattr(queued, "_MAX_QUEUED_STEPS", 2)
    monkeypatch.setattr(queued, "_CLOSE_TIMEOUT_SECONDS", 0.3)
    run.train("trainer.logger=[tensorboard,mlflow,wandb]", "trainer.total_training_steps=6", "trainer.save_freq=-1")
    release.set()
    assert list(run.metrics) == [1, 2, 3, 4, 5, 6]
    assert [run.metrics[6][f"logger/{name}/dropped"] for name in queued.LOGGERS] == [2, 5, 1]
    for expected in ("tensorboard logger missed 6", "mlflow logger missed 1", "server is down", ".[wandb]"):
        assert expected in caplog.text


def test_json_logs_are_json_to_the_last_line(run, capsys):
    main(arguments=run.overrides("trainer.log_format=json", "trainer.balance_batch=true"))
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    [step] = [line for line in lines if "step" in line]
    assert step["metrics"] | {"step": 1} == run.metrics[1] and time.strftime("%Y") in step["time"]
    assert step in map(json.loads, (run.directory / "logs/driver.log").read_text().splitlines())
    with pytest.raises(SystemExit):
        main(arguments=run.overrides("trainer.log_format=json", "rollout.nn=2"))
    assert json.loads(capsys.readouterr().err)["level"] == "error"
