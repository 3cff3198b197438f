"""Training, from a script or a notebook."""

import contextlib
import os
import signal
import sys
import threading
import tomllib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TextIO, overload

from torch import Tensor

from actorpp import _core, _ranks, _topology
from actorpp.data import Data, as_batch, bind_source
from actorpp.errors import InputError, print_warning
from actorpp.events import EndEvent, EvalEvent, Event, Generation, Prediction, StepEvent
from actorpp.model import Model, bind_model
from actorpp.objective import Objective
from actorpp.optimizers import MakeOptimizer, Optimizer, as_torch_optimizer


@dataclass(frozen=True)
class Sampling:
    """How generation chooses its tokens. A temperature of 0 is greedy."""

    temperature: float = 0
    top_p: float = 1
    seed: int = 0
    max_new_tokens: int = 64


def _writer(console: TextIO) -> Callable[[bytes], None]:
    def write(text: bytes) -> None:
        console.write(text.decode(errors="replace"))
        console.flush()

    return write


def _calling(method: Callable[..., None]) -> Callable[..., None]:
    """The library holds it, so it must not keep its Runtime alive."""
    weak = weakref.WeakMethod(method)
    return lambda *arguments: (weak() or (lambda *_: None))(*arguments)


class Runtime:
    """Trains a model on the ranks that mpirun started, on those of `comm`, or in this process.

    Every rank makes the same calls in the same order, and gets the same results and errors. Calls
    release the GIL. Ctrl-C takes effect when the call under way has ended. Files are written only
    if the topology names output.dir, and a checkpoint there is resumed.

    Args:
        topology: a TOML file, or a dict of its tables. With `inference` and no `model`, also a
            run's, a checkpoint's or a model's folder.
        model: your own layers, in place of the topology's [model].
        data: samples for them: a Data, or the training's dataset.
        comm: a communicator of mpi4py's.
        overrides: texts "table.key=VALUE", as for --set.
        optimizer: a class of torch.optim, a function from parameters to such an optimizer, or an
            actorpp.Optimizer.
        objective: a built-in model's loss, in place of the cross-entropy.
        rebalancer: from each piece's blocks and the last step, to the blocks from now on.
        inference: only evaluate, generate and read the newest weights.
        allow_changes: resume although the data, optimizer, seed or batch size changed.
        overwrite: start again in a folder that holds a run.
        console: on the first rank it gets the layout and the progress, as sys.stdout might.
        on_warning: gets the lines that the program prints on standard error.
        on_lost_rank: is told that a rank has died or stalled, before calls raise RunError.
    """

    def __init__(
        self,
        topology: _topology.Topology,
        model: Model | None = None,
        data: Any = None,
        *,
        comm: Any = None,
        overrides: Sequence[str] = (),
        optimizer: Optimizer | MakeOptimizer | None = None,
        objective: Objective | None = None,
        rebalancer: Callable[[list[int], StepEvent], Sequence[int]] | None = None,
        inference: bool = False,
        allow_changes: bool = False,
        overwrite: bool = False,
        console: TextIO | None = None,
        on_warning: Callable[[str], None] = print_warning,
        on_lost_rank: Callable[[str], None] | None = None,
    ) -> None:
        if console is not None and not hasattr(console, "write"):
            raise InputError(f"console: is a {type(console).__name__}; give one such as sys.stdout")
        handle = _ranks.handle_of(comm)
        overrides = _topology.as_list(overrides)
        if inference and model is None and isinstance(topology, str | os.PathLike):
            stated = _core.Topology.for_inference(topology, overrides, _ranks.size_of(handle))
        else:
            stated = _topology.load(topology, overrides)
        if (of_torch := as_torch_optimizer(optimizer)) and not inference:
            settings = of_torch.settings(stated, tomllib.loads(stated.to_toml())["optimizer"])
            stated = _topology.load(topology, [*overrides, *settings])
        if model is None and data is not None:
            raise InputError(
                "data: is for your own model; name files in data.train, or hand batches to step()"
            )
        sources = data if isinstance(data, Data) else Data(data)

        def lose(text: str) -> None:
            _ranks.note_lost_rank()
            if on_lost_rank:
                on_lost_rank(text)

        self._core = _core.Runtime()
        self._busy = threading.Lock()
        self._callbacks: list[Callable[[Event], object]] = []
        self._is_listening = False
        self._stop_event: threading.Event | None = None
        self._close = weakref.finalize(self, self._core.close)
        _ranks.closers[:] = [each for each in _ranks.closers if each.alive]
        _ranks.closers.append(self._close)
        with self._call():
            self._core.open(
                stated,
                None if model is None else bind_model(model),
                bind_source(sources.train, "Data.train"),
                bind_source(sources.eval, "Data.eval"),
                handle,
                optimizer=of_torch.bound() if of_torch else optimizer,
                objective=objective,
                rebalancer=rebalancer,
                inference=inference,
                allow_changes=allow_changes,
                overwrite=overwrite,
                console=console and _writer(console),
                console_is_terminal=bool(console and console.isatty()),
                on_warning=on_warning,
                on_lost_rank=lose,
            )

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._busy.acquire(blocking=False):
            raise InputError(
                "this Runtime is within another call; call it from one thread at a time, and not "
                "from a callback or a layer"
            )
        try:
            yield
        finally:
            self._busy.release()

    @contextlib.contextmanager
    def _call(self, *deferred: int) -> Iterator[None]:
        with self._alone():
            stop = self._stop = _core.StopFlag()
            if threading.current_thread() is not threading.main_thread():
                yield
                return
            # An impatient second Ctrl-C must not cost a notebook its variables.
            stop.defer_interrupt([signal.SIGINT, *deferred], not hasattr(sys, "ps1"))
            try:
                yield
            finally:
                if received := stop.end_deferring():
                    signal.raise_signal(received)

    def _tell(self, event: Event) -> None:
        for callback in self._callbacks:
            callback(event)
        if self._stop_event and self._stop_event.is_set():
            self._stop.set()

    def _listen(self) -> None:
        if not self._is_listening:
            self._core.on_event(_calling(self._tell))
            self._is_listening = True

    def train(self, stop: threading.Event | None = None) -> EndEvent:
        """The steps up to train.steps, then `finish`.

        Once `stop` is set on any rank, it saves within two steps and returns. After Ctrl-C or
        SIGTERM it saves likewise, and then the signal has its usual effect.
        """
        if stop is not None and not hasattr(stop, "is_set"):
            raise InputError(
                f"train: stop is a {type(stop).__name__}; give a threading.Event, and the number "
                "of steps as train.steps"
            )
        with self._call(signal.SIGTERM):
            self._stop_event = stop
            if stop:
                self._listen()
            return self._core.train(self._stop)

    def step(self, batch: Any = None) -> StepEvent:
        """One step on the data's next samples, or on a whole batch, the same on every rank."""
        with self._call():
            return self._core.step(*_batch(batch))

    def backward(self, batch: Any = None) -> StepEvent:
        """A step's first half, after which gradients can be read."""
        with self._call():
            return self._core.backward(*_batch(batch))

    def update(self) -> StepEvent:
        """A step's second half."""
        with self._call():
            return self._core.update()

    def finish(self) -> EndEvent:
        """Ends your own loop: the last checkpoint, the export, the evaluation and the report."""
        with self._call():
            return self._core.finish()

    def evaluate(self, batch: Any = None) -> EvalEvent:
        """Scores the evaluation's data, or a batch."""
        with self._call():
            return self._core.evaluate(*_batch(batch))

    def save(self) -> Path:
        """Writes a checkpoint, and returns its folder once it is durable."""
        with self._call():
            return self._core.save()

    @overload
    def generate(self, prompt: str, sampling: Sampling | None = None) -> Generation: ...
    @overload
    def generate(self, prompt: list[int], sampling: Sampling | None = None) -> list[int]: ...
    def generate(
        self, prompt: str | list[int], sampling: Sampling | None = None
    ) -> Generation | list[int]:
        """Text from text, or new tokens from tokens, for a built-in model."""
        with self._call():
            return self._core.generate(prompt, sampling or Sampling())

    def chat(self, message: str, sampling: Sampling | None = None) -> Generation:
        """The assistant's answer to a user's message, through the chat template."""
        with self._call():
            return self._core.chat(message, sampling or Sampling())

    def parameter(self, name: str) -> Tensor:
        """A whole fp32 copy of a parameter or buffer on the CPU, whatever the layout."""
        with self._call():
            return self._core.parameter(name)

    def gradient(self, name: str) -> Tensor:
        """Likewise, between `backward` and `update`. It has not been clipped."""
        with self._call():
            return self._core.gradient(name)

    def set_learning_rate(self, lr: float | None) -> None:
        """For the updates from now on. None returns to the topology's schedule."""
        with self._alone():
            self._core.set_learning_rate(lr)

    def on_event(self, callback: Callable[[Event], object]) -> None:
        """Adds a callback on this rank. It runs within the calls above, and makes none itself."""
        with self._alone():
            self._listen()
            self._callbacks.append(callback)

    def on_prediction(self, callback: Callable[[Prediction], object]) -> None:
        """Likewise, for each sample of every evaluation of a language model."""
        with self._alone():
            self._core.on_prediction(callback)

    def on_token(self, callback: Callable[[int], object]) -> None:
        """Likewise, for each token as it is generated."""
        with self._alone():
            self._core.on_token(callback)

    def on_text(self, callback: Callable[[str], object]) -> None:
        """Likewise on the first rank, for the parts of a Generation's text as they come."""
        with self._alone():
            self._core.on_text(callback)

    def parameter_names(self) -> list[str]:
        """What `parameter` and `gradient` read."""
        return self._core.parameter_names()

    def buffer_names(self) -> list[str]:
        """The modules' persistent buffers, which `parameter` reads too."""
        return self._core.buffer_names()

    def steps_taken(self) -> int:
        """Those of a resumed checkpoint included."""
        return self._core.steps_taken()

    def topology(self) -> dict[str, Any]:
        """Every table, with each "auto" resolved."""
        return tomllib.loads(self._core.topology().to_toml())

    def rank(self) -> int:
        """This process's, in the communicator."""
        return self._core.rank()

    def ranks(self) -> int:
        """The communicator's size."""
        return self._core.ranks()

    def close(self) -> None:
        """Ends the runtime on every rank and frees its folder, as leaving a `with` does."""
        with self._alone():
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _batch(given: Any) -> list[dict[str, Tensor]]:
    return [] if given is None else [as_batch(given, "the batch")]
