"""Each reply is that of its own request, whatever users' code does in a child or on a thread."""

import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.scripted import play, replies
from verl_like import UserError
from verl_like.rewards import compute_score


@pytest.mark.parametrize("processes", [1, 0])
@pytest.mark.cluster
def test_a_reward_function_that_forks_scores_each_sample_itself(run, processes):
    done = run.process("custom_reward_function.name=forks", f"reward.num_workers={processes}", timeout=120)
    assert done.returncode == 0 and done.stdout.count("step 1/1") == 1
    assert [each["score"] for each in run.samples(1)] == [
        zlib.crc32(each["output"].encode()) / 2**32 for each in run.samples(1)
    ]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_an_environment_that_forks_answers_each_turn_once(tmp_path, kind):
    (tmp_path / "forking.py").write_text(
        f"import os\nclass Echo:\n    {kind} step(self, answer):\n"
        "        if not (child := os.fork()):\n            return 'from the fork', 0, False\n"
        "        os.waitpid(child, 0)\n        return answer, 0, answer == 'c'\n"
    )
    [episode] = play(
        tmp_path, [["a", "b", "c"]], f"+rollout.agent.environments.echo.class_name={tmp_path}/forking.py:Echo"
    )
    assert replies(episode) == ["a", "b"] and not episode.failure


@pytest.mark.timeout(90)
def test_the_rewards_timeout_holds_on_any_thread(run, tmp_path):
    settings = [
        "custom_reward_function.name=hangs_and_says_so",
        f"+custom_reward_function.reward_kwargs.flag={tmp_path}/f",
    ]
    settings += ["reward.timeout=0.2", "trainer.max_restarts=0", "data.train_batch_size=1", "rollout.n=2"]
    with pytest.raises(UserError, match=r"no result within reward\.timeout"):
        ThreadPoolExecutor(1).submit(run.train, *settings).result(60)


@pytest.mark.timeout(90)
def test_the_maths_scorers_limit_holds_on_any_thread():
    thread = ThreadPoolExecutor(1)
    for answer, score in ((r"\frac{2}{4}", 1), ("9^{9^{9^{9}}}", 0), (r"\sqrt{1/4}", 1)):
        assert thread.submit(compute_score, "math", rf"\boxed{{{answer}}}", "0.5").result(40) == score


def test_a_reward_that_no_float_holds_is_a_failed_sample(run):
    run.train("custom_reward_function.name=sometimes_huge")
    assert 0 < run.metrics[1]["reward/failures"] == sum(not each["scored"] for each in run.samples(1))
