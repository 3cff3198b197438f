"""What a Runtime reports. The fields are those of the C++ structs and of metrics.jsonl."""

from dataclasses import dataclass

from actorpp.schedules import Span


@dataclass(frozen=True)
class LayerSeconds:
    """One layer's seconds in a step, summed over its microbatches. Recomputing counts as B."""

    layer: int
    forward: float
    backward_input: float
    backward_weight: float


@dataclass(frozen=True)
class HeldBytes:
    """The most bytes that one worker has held of each kind. `offloaded` are the host's."""

    parameters: int
    gradients: int
    optimizer: int
    offloaded: int


@dataclass(frozen=True)
class OperatorSeconds:
    """One operator's calls in a step of output.profile."""

    name: str
    calls: int
    seconds: float
    flops: float
    bytes: float


@dataclass(frozen=True)
class ExpertLoad:
    """The tokens that one layer's router sent to each of its experts in a step."""

    layer: int
    tokens: list[int]


@dataclass(frozen=True)
class WorkerProfile:
    """What one worker measured in one step. The rest of the step is waiting."""

    compute_seconds: float
    transfer_seconds: float
    update_seconds: float
    peak_memory_bytes: int
    layers: list[LayerSeconds]
    spans: list[Span]
    held: HeldBytes
    operators: list[OperatorSeconds]


@dataclass(frozen=True)
class Metric:
    """One of an Objective's figures, averaged as its loss is."""

    name: str
    value: float


@dataclass(frozen=True)
class StartEvent:
    """The layout that a run starts with. `layers` has the blocks of each piece."""

    ranks: int
    pids: list[int]
    stages: int
    replicas: int
    layers: list[int]
    tensor: int
    sequence: int
    expert: int


@dataclass(frozen=True)
class ResumeEvent:
    """The run goes on after this step."""

    step: int


@dataclass(frozen=True)
class StepEvent:
    """One step. `tokens` were scored, and `loss` is NaN if there were none."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens: int
    input_tokens: int
    seconds: float
    skipped: bool
    workers: list[WorkerProfile]
    loss_scale: float | None
    expert_load: list[ExpertLoad]
    balance_loss: float | None
    metrics: list[Metric]


@dataclass(frozen=True)
class EvalEvent:
    """One evaluation."""

    step: int
    loss: float
    perplexity: float
    accuracy: float
    tokens: int
    metrics: list[Metric]


@dataclass(frozen=True)
class RebalanceEvent:
    """Blocks have moved. The two lists have those of each piece."""

    step: int
    from_: list[int]
    to: list[int]
    seconds: float


@dataclass(frozen=True)
class CheckpointEvent:
    """A checkpoint has been published. Training stalled for `seconds`."""

    step: int
    seconds: float


@dataclass(frozen=True)
class EndEvent:
    """A run's end: `interrupted` by a stop, or `stopped_early` by train.patience."""

    step: int
    interrupted: bool
    peak_memory_bytes: list[int]
    held: list[HeldBytes]
    stopped_early: bool


Event = (
    StartEvent | ResumeEvent | StepEvent | EvalEvent | RebalanceEvent | CheckpointEvent | EndEvent
)


@dataclass(frozen=True)
class Prediction:
    """One sample of an evaluation: its scored tokens, and the likeliest in the place of each."""

    step: int
    index: int
    loss: float
    labels: list[int]
    predictions: list[int]


@dataclass(frozen=True)
class Generation:
    """Generated text, and its new tokens."""

    text: str
    token_ids: list[int]


@dataclass(frozen=True)
class Versions:
    """Of this build, and of the MPI that is loaded."""

    actorpp: str
    libtorch: str
    caf: str
    mpi: str
    nccl: str
