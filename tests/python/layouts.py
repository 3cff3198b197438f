"""Short ways to state a layout in a test."""

import pytest

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zb-h1", "zb-h2", "zbv", "dualpipev", "auto"]
AXES = ["tensor", "sequence", "sequence_mode", "zero", "offload", "collectives"]
AXES += ["zero_group", "zero_parameters", "prefetch", "memory_limit", "expert", "transport"]
# On GPUs only the actors' own messages keep one order of sums on every split.
WITHOUT_NCCL = {"parallel.transport": "mpi"}


# `eval` gives a run's own figures to the bit only in the run's layout, which the planner's is not.
AS_EVAL_RUNS = {"pipeline.stages": 1}


def layout(stages=1, replicas=1, **keys):
    settings = {
        f"{'parallel' if key in AXES else 'pipeline'}.{key}": value for key, value in keys.items()
    }
    return {"pipeline.stages": stages, "parallel.replicas": replicas} | settings


def on_ranks(ranks, **keys):
    """A (settings, ranks) pair for pytest. None is one process, without mpirun."""
    name = "-".join(f"{key}={value}" for key, value in (keys | {"ranks": ranks}).items())
    return pytest.param(layout(**keys), ranks, id=name.replace(" ", ""))
