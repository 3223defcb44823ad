from contextlib import closing

import pytest

from tests.families.table import Table
from tests.support.runs import Run
from verl_like import load_config
from verl_like.job.resources import ClusterResources


@pytest.fixture
def table(request):
    return Table(rewrite=request.config.getoption("--write-docs"))


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory, model_path):
    """Config overrides for two workers, and the pool that all runs with them share."""
    settings = ["trainer.launcher=ray", "trainer.n_gpus_per_node=2"]
    config = load_config(Run(tmp_path_factory.mktemp("pool"), model_path()).overrides(*settings))
    with closing(ClusterResources(config)) as resources:
        yield settings, resources
