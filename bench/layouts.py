"""The default layout beside the layouts that a user might state."""

from functools import partial

from runner import Effort, Record, read_topology, run_actorpp

LAUNCHES = {1: "one process", 2: "`mpirun -n 2`"}  # by ranks
# Steps that the search times, and steps that a turn times.
STEPS = {"tiny": (60, 100), "small": (3, 5), "base": (1, 2)}

Layout = dict[str, object]


def stated_layouts(workload: str) -> list[Layout]:
    """On each axis, large microbatches and small ones."""
    samples = read_topology(workload)["train"]["batch_size"]
    replicas = {"parallel.replicas": 2, "parallel.zero": 1}
    stages = {"pipeline.stages": 2, "pipeline.schedule": "auto"}
    layouts: list[Layout] = [{"pipeline.chunks": chunks} for chunks in (1, 4)]
    layouts += [replicas | {"pipeline.chunks": chunks} for chunks in (1, min(4, samples // 2))]
    layouts += [stages | {"pipeline.chunks": chunks} for chunks in {4, min(8, samples)}]
    return [*layouts, {"parallel.tensor": 2, "pipeline.chunks": 1}]


def compare(workload: str, effort: Effort, record: Record) -> None:
    """Each stated layout runs once, and the fastest then takes turns with the default."""
    search_steps, turn_steps = STEPS[workload]

    def run(side: str, layout: Layout, ranks: int, steps: int) -> float:
        settings = layout | {"train.steps": 1 + (effort.steps or steps)}
        done = run_actorpp(workload, settings, ranks=ranks, stated_layout=False)
        record(side=side, ranks=ranks, setting=done.layout(), step_seconds=done.step_seconds())
        return done.step_seconds()

    layouts = sorted(stated_layouts(workload), key=lambda one: run("search", one, 1, search_steps))
    # Chunks alone make one worker, which two ranks cannot share.
    best = {1: layouts[0], 2: next(one for one in layouts if set(one) != {"pipeline.chunks"})}
    for ranks in [*LAUNCHES] * effort.repeats:
        run("default", {}, ranks, turn_steps)
        run("stated", best[ranks], ranks, turn_steps)


def measure(effort: Effort, record: Record) -> None:
    for workload in STEPS:
        compare(workload, effort, partial(record, of=workload))
