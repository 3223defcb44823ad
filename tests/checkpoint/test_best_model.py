"""The best model, the last validation, and the default checkpoint retention."""

import json
import shutil

import pytest

from tests.support.faults import refusal
from tests.support.runs import WORDS, Run, write_lines
from tests.support.saved_runs import grpo_with, same_weights, saved_steps
from tests.support.scripted_scores import best_step, script_validation_scores, steps
from verl_like import UserError, load_config, output, train
from verl_like.checkpoint import manager
from verl_like.cli import main
from verl_like.cli.commands import run_check

ACC = "val-core/letters/acc/mean@1"


def test_the_best_model_is_kept_with_no_save_and_the_last_lines_name_it(run, tmp_path, capsys):
    main(
        None,
        run.overrides(*script_validation_scores(run, 0.2, 0.68, 0.68, 0.3, 0.115), steps(8), "trainer.test_freq=2"),
    )
    best, last = capsys.readouterr().out.splitlines()[-2:]
    assert f"0.680 at step 2, in {run.directory / 'best_model'}" in best
    assert f"0.115 at step 8, in {run.directory / 'final_model'}" in last
    shorter = Run(tmp_path / "shorter", run.model).train(steps(2))
    assert saved_steps(run) == [8] and same_weights(run.directory / "best_model", shorter.directory / "final_model")
    card = (run.directory / "best_model/README.md").read_text()
    assert "for 2 steps" in card and "0.68" in card and (run.directory / "best_model/tokenizer.json").exists()


def test_step_0_counts_a_resume_remembers_and_another_validation_starts_anew(run):
    run.train(*script_validation_scores(run, 0.5, 0.4))
    assert same_weights(run.directory / "best_model", run.model)
    assert best_step(run.train(*script_validation_scores(run, 0.45), steps(2))) == 0
    assert best_step(run.train(*script_validation_scores(run, 0.6), steps(3))) == 3
    run.train(*script_validation_scores(run, 0.1), steps(4), "trainer.best_metric=val-aux/letters/other/mean@1")
    assert best_step(run) == 4 and list(run.directory.glob("previous_*/best_model/best.json"))
    with pytest.raises(UserError, match="Did you mean val-core/letters/acc/mean@1"):
        run.train(*script_validation_scores(run, 0.1), steps(5), "trainer.best_metric=val-core/letters/acc/mean")


def test_a_run_that_goes_back_takes_its_best_from_the_checkpoints(run):
    every = ["trainer.save_freq=1", "trainer.test_freq=1"]
    run.train(*script_validation_scores(run, 0.1, 0.7, 0.2, 0.9), steps(3), *every)
    run.train(
        *script_validation_scores(run, 0.3),
        steps(3),
        *every,
        f"trainer.resume_from_path={run.directory / 'global_step_2'}",
    )
    assert best_step(run) == 1 and same_weights(run.directory / "best_model", run.role(1) / "huggingface")
    assert json.loads((run.directory / "previous_1/best_model/best.json").read_text())["value"] == 0.9


def test_a_score_on_other_validation_rows_is_not_compared(run, tmp_path):
    settings = script_validation_scores(run, 0.1, 0.9, 0.3)
    run.train(*settings)
    write_lines(tmp_path / "val.jsonl", [{"data_source": "letters", "prompt": "hen", "extra_info": {"a": 1}}])
    later = Run(tmp_path / "later", run.model)
    assert best_step(later.train(*settings, steps(2), f"trainer.resume_from_path={run.role(1).parent}")) == 2


def test_a_data_source_whose_scores_all_fail_makes_no_new_best(run):
    settings = [*script_validation_scores(run, -1, -2), "reward.max_failure_share=1", "trainer.max_restarts=0"]
    run.train(*settings).train(*settings, steps(2))  # The scores have run out.
    assert run.metrics[2][ACC] == -2 and best_step(run) == 0


def test_a_loss_is_minimised(run, tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", ({"prompt": word, "completion": " is here"} for word in WORDS))
    run.train("algorithm=sft", f"data.train_files={rows}", f"data.val_files={rows}", steps(2), "trainer.test_freq=1")
    assert best_step(run) == min(run.metrics, key=lambda step: run.metrics[step]["validation/loss"]) > 0


def test_a_kill_between_the_two_renames_loses_no_best_model(run):
    best = run.train(*script_validation_scores(run, 0.1, 0.7)).directory / "best_model"
    (scratch := run.directory / f".best_model.0{output._STAGING_SUFFIX}").mkdir()
    (scratch / "lock").touch()
    shutil.copytree(best.rename(scratch / "new"), scratch / "old")
    assert best_step(run.train(*script_validation_scores(run, 0.2), steps(2), "trainer.max_actor_ckpt_to_keep=1")) == 1
    assert not scratch.exists()


def test_the_last_step_is_validated_unless_that_is_turned_off_and_the_card_has_only_its_score(run):
    card = run.train(*script_validation_scores(run, 0.25, 0.75), steps(2)).directory / "final_model/README.md"
    assert {step: line[ACC] for step, line in run.metrics.items() if ACC in line} == {0: 0.25, 2: 0.75}
    assert "Held out, at step 2" in card.read_text()
    run.train(*script_validation_scores(run, 0.25), steps(2), "trainer.test_freq=-1", "trainer.resume_mode=disable")
    assert [step for step, line in run.metrics.items() if ACC in line] == [0] and "Held out" not in card.read_text()


def test_timed_saves_keep_the_last_two_the_best_and_the_one_saved_at_a_stop(run, monkeypatch, capsys):
    monkeypatch.setattr(manager, "_SECONDS_BETWEEN_SAVES", 0)
    settings = [*script_validation_scores(run, 0.1, 0.2, 0.3, 0.4, 0.9, *[0.5] * 6), "trainer.test_freq=1", steps(9)]
    with pytest.raises(ZeroDivisionError):
        run.train(*settings, dataflow=grpo_with({3: lambda: 1 / 0}))
    assert saved_steps(run) == [1, 2]
    assert saved_steps(run.train(*settings)) == [2, 4, 8, 9]
    run_check(run.overrides(f"data.val_files={run.directory / 'data.jsonl'}", steps(50)))
    assert "for the 4 that exist at once" in capsys.readouterr().out


def test_an_earlier_releases_checkpoint_is_never_pruned_as_a_timed_save(format_1, monkeypatch):
    monkeypatch.chdir(format_1)
    monkeypatch.setattr(manager, "_SECONDS_BETWEEN_SAVES", 0)
    train(load_config(["trainer.save_freq=null", steps(6)], "ppo/config.yaml"))
    assert saved_steps(Run(format_1 / "ppo", "")) == [2, 5, 6]


def test_the_larger_of_the_actors_and_critics_retention_limits_applies(run):
    limits = ["trainer.max_actor_ckpt_to_keep=1", "trainer.max_critic_ckpt_to_keep=2"]
    assert saved_steps(run.train("algorithm=ppo", "trainer.save_freq=1", steps(3), *limits)) == [2, 3]


def test_val_only_never_scores_one_model_in_the_name_of_another(run, model_path, capsys):
    only = [f"data.val_files={run.train().directory / 'data.jsonl'}", "trainer.val_only=true"]
    assert "is another model" in refusal(
        lambda given: main(None, given), run.overrides(*only, f"model.path={model_path(seed=1)}"), capsys
    )
    main(None, run.overrides(*only))
    assert capsys.readouterr().out.endswith(f"the scores of {run.directory / 'global_step_1'}\n")
    assert not (run.directory / "best_model").exists()
