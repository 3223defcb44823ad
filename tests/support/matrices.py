"""CI runs one case of each kind. `make test-all` runs the others too."""

import pytest


def more(*values, **options):
    """A set of parameters that runs only with --exhaustive."""
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


def only(kept, cases):
    """Each of the cases, of which those that are not `kept` run only with --exhaustive."""
    assert all(case in cases for case in kept)
    return [case if case in kept else more(*case if isinstance(case, tuple) else [case]) for case in cases]
