import errno
import os
import sys
import tempfile

import pytest
import torch

from verl_like.platforms.host_memory import create_shared_buffer, open_shared_buffer
from verl_like.platforms.shared_memory import create_region, open_region
from verl_like.rpc.child_streams import open_input
from verl_like.rpc.memfd import create_memfd

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has memfds.")


@pytest.fixture(autouse=True)
def condas_python_with_no_disk(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))


def test_a_region_is_shared():
    region = create_region(4)
    other = open_region(region.handle)
    region[:] = b"abcd"
    assert other[:] == b"abcd"


def test_a_buffer_is_shared():
    buffer, handle = create_shared_buffer(3)
    buffer.copy_(torch.tensor([1, 2, 3]))
    assert open_shared_buffer(handle).tolist() == [1, 2, 3]


def test_a_childs_input_is_in_memory_and_no_other_child_inherits_it():
    with open_input(b"word") as file:
        assert file.read() == b"word" and not os.get_inheritable(file.fileno())


def test_the_kernels_refusal_is_an_os_error():
    with pytest.raises(OSError) as raised:
        create_memfd("x" * 300)
    assert raised.value.errno == errno.EINVAL
