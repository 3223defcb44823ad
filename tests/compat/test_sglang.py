"""SGLang's internals are where, and what, verl_like.compat.sglang takes them to be."""

import pytest

from tests.support import engines


@pytest.mark.engines
def test_the_internals_fit_the_installed_engine():
    engines.run_checks("sglang", "engine_internals.py")
