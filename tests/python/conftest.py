import os

import pytest

pytest.register_assert_rewrite("oracle", "program", "training")

from program import Workspace  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACTORPP_CACHE", str(tmp_path_factory.mktemp("cache")))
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
