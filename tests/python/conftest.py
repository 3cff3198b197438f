import itertools
import os
import random

import pytest

pytest.register_assert_rewrite("oracle", "program", "training")

from program import Workspace  # noqa: E402


def pytest_collection_modifyitems(config, items):
    """With ACTORPP_TEST_CASES=half, a long list of cases against the oracle runs a fixed half."""
    if os.environ.get("ACTORPP_TEST_CASES") != "half":
        return
    left_out = set()
    for test, cases in itertools.groupby(items, lambda item: item.nodeid.partition("[")[0]):
        cases = list(cases)
        if len(cases) >= 6 and "oracle" in cases[0].fixturenames and "random_layout" not in test:
            left_out.update(random.Random(test).sample(cases, len(cases) // 2))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACTORPP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ACTORPP_SNAPSHOT_DIR", str(tmp_path_factory.mktemp("snapshots")))
        # Some tests compare the bits of runs with different caches, each of which would time anew.
        patch.setenv("ACTORPP_CPU_GEMM", os.environ.get("ACTORPP_CPU_GEMM", "own"))
        yield


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(tmp_path)
    yield workspace
    workspace.close()


@pytest.fixture(scope="session")
def oracle(tmp_path_factory):
    # Imported here, because torch and transformers take seconds that other tests need not pay.
    from oracle import Oracle

    return Oracle(tmp_path_factory.mktemp("oracle"))
