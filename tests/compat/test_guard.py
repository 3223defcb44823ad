"""The version guard."""

import pytest
import torch

from verl_like.compat.guard import IncompatibleLibrary, Library

TORCH = Library("torch")


@pytest.mark.parametrize(
    "use",
    [
        lambda: TORCH.get(torch, "_C._moved"),
        lambda: TORCH.import_module("torch._moved.further"),
        lambda: TORCH.replace(torch, "_moved", 1),
        lambda: TORCH.patched(torch, "_moved", 1).__enter__(),
    ],
)
def test_a_name_that_has_moved_is_an_error_with_the_version_to_install(use):
    with pytest.raises(IncompatibleLibrary, match=r"torch 2\.\S+ has no torch\S*_moved.*Install 'torch==2\.\d+\.\*'"):
        use()
    assert not hasattr(torch, "_moved")


def test_a_patch_is_undone_exactly():
    class Base:
        inherited = 1

    class Derived(Base):
        own = staticmethod(lambda: 1)

    with TORCH.patched(Derived, "inherited", 2), TORCH.patched(Derived, "own", 2):
        assert (Derived.inherited, Derived.own) == (2, 2)
    assert "inherited" not in vars(Derived) and Derived().own() == 1
