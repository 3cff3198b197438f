"""The default layout beside the layouts that a user might state."""

from runner import Effort, Record, read_topology, run_actorpp

DEFAULTS = {"default": 1, "default under mpirun": 2}  # with their ranks
TIMED_STEPS = {"tiny": 60, "small": 4, "base": 1}


def stated_layouts(workload: str) -> list[dict[str, object]]:
    """On each axis, large microbatches and small ones."""
    samples = read_topology(workload)["train"]["batch_size"]
    replicas = {"parallel.replicas": 2, "parallel.zero": 1}
    stages = {"pipeline.stages": 2, "pipeline.schedule": "auto"}
    layouts: list[dict[str, object]] = [{"pipeline.chunks": chunks} for chunks in (1, 4)]
    layouts += [replicas | {"pipeline.chunks": chunks} for chunks in (1, min(4, samples // 2))]
    layouts += [stages | {"pipeline.chunks": chunks} for chunks in {4, min(8, samples)}]
    return [*layouts, {"parallel.tensor": 2, "pipeline.chunks": 1}]


def measure(effort: Effort, record: Record) -> None:
    """Each stated layout runs once, and the fastest then takes turns with the defaults."""
    for workload, timed in TIMED_STEPS.items():
        steps = {"train.steps": 1 + (effort.steps or timed)}
        layouts = stated_layouts(workload)
        seconds = []
        for layout in layouts:
            run = run_actorpp(workload, steps | layout, ranks=1, stated_layout=False)
            seconds.append(run.step_seconds())
            record(of=workload, side="search", setting=run.layout(), step_seconds=seconds[-1])
        best = layouts[seconds.index(min(seconds))]
        for side, ranks in [*DEFAULTS.items(), ("stated", 1)] * effort.repeats:
            settings = steps | (best if side == "stated" else {})
            run = run_actorpp(workload, settings, ranks=ranks, stated_layout=False)
            record(of=workload, side=side, setting=run.layout(), step_seconds=run.step_seconds())
