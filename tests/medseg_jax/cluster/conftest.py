import os

import pytest

from tests.medseg_jax.cluster.manual import Site


def pytest_runtest_setup(item):
    if item.get_closest_marker("cluster") and "MEDSEG_CLUSTER_STATE" not in os.environ:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("must run under scripts/with-cluster")


@pytest.fixture
def site(tmp_path, phantoms):
    with Site(tmp_path, phantoms) as site:
        yield site
