import asyncio
import subprocess
import sys
from types import SimpleNamespace

import pytest

from verl_like.rpc.child_streams import StderrRelay, open_input


async def start(relay, script, **options):
    with relay as stderr:
        return await asyncio.create_subprocess_exec("sh", "-c", script, stderr=stderr, **options)


def test_an_input_larger_than_a_pipe_is_read_whole():
    with open_input(content := bytes(range(256)) * 5000) as stdin:
        assert subprocess.check_output(["cat"], stdin=stdin) == content


def test_all_of_a_long_stderr_is_copied_and_its_end_is_kept(capfd):
    async def relay_numbers():
        relay = StderrRelay(13)
        await (await start(relay, "seq 200000 >&2")).wait()
        return relay.read_tail()

    assert asyncio.run(relay_numbers()) == b"\n199999\n200000\n"[-13:]
    assert capfd.readouterr().err.split() == [str(number) for number in range(1, 200001)]


def test_a_process_that_the_child_leaves_behind_is_not_waited_for_and_may_still_write(tmp_path):
    async def leave_one():
        relay = StderrRelay(100)
        script = "echo early >&2; (until [ -e go ]; do sleep 0.01; done; echo late >&2) &"
        await (await start(relay, script, cwd=tmp_path)).wait()
        assert relay.read_tail() == b"early\n"
        (tmp_path / "go").touch()
        while relay.read_tail() != b"early\nlate\n":
            await asyncio.sleep(0.01)

    try:
        asyncio.run(asyncio.wait_for(leave_one(), 60))
    finally:
        (tmp_path / "go").touch()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has /dev/full.")
def test_a_log_that_is_full_does_not_fail_the_child(monkeypatch):
    async def relay_one_word():
        relay = StderrRelay(100)
        return await (await start(relay, "echo word >&2")).wait(), relay.read_tail()

    with open("/dev/full", "wb", buffering=0) as full:
        monkeypatch.setattr(sys, "stderr", SimpleNamespace(buffer=full))
        assert asyncio.run(relay_one_word()) == (0, b"word\n")
