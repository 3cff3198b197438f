"""What the peers share. Each of their runs is a fork, so the imports are paid for once."""

import ctypes
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

TIME_LIMIT_SECONDS = 600

Result = dict[str, Any]


class PeerFailed(Exception):
    pass


def retain_freed_memory() -> None:
    """glibc otherwise unmaps every large tensor, and faults the next one in again."""
    libc, m_trim_threshold, m_mmap_max = ctypes.CDLL(None), -1, -4
    libc.mallopt(m_mmap_max, 0)
    libc.mallopt(m_trim_threshold, -1)


def prepare_compiler() -> None:
    from torch._inductor import config, cpu_vec_isa

    config.compile_threads = 1  # a pool would import torch again, on cores that are full
    cpu_vec_isa.valid_vec_isa_list()  # it starts several Pythons; the forks inherit its answer


@dataclass(frozen=True)
class Turns:
    """After its warm-up a peer takes `count` turns of `steps`, and sleeps through `before` each."""

    warmup: int
    steps: int
    count: int = 1
    before: Callable[[], None] = lambda: None

    @property
    def total_steps(self) -> int:
        return self.warmup + self.count * self.steps

    def spans(self) -> list[slice]:
        """The steps of each turn."""
        firsts = range(self.warmup, self.total_steps, self.steps)
        return [slice(first, first + self.steps) for first in firsts]

    def medians(self, seconds: list[float]) -> list[float]:
        return [statistics.median(seconds[span]) for span in self.spans()]


@dataclass
class Fork:
    rank: int
    store: str  # a file for the ranks to meet in
    before_step: Callable[[int], None]


def run_in_forks(ranks: int, turns: Turns, train: Callable[[Fork], Result]) -> Result:
    """Calls `train` in each fork, and gives the first one's result."""
    forks = torch.multiprocessing
    waiting, released = (forks.get_context("fork").Semaphore(0) for _ in range(2))

    def before_step(step: int) -> None:
        if step >= turns.warmup and (step - turns.warmup) % turns.steps == 0:
            waiting.release()
            released.acquire()

    def wait_until(done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + TIME_LIMIT_SECONDS
        while not done():
            context.join(timeout=0)  # raises if a fork has failed
            if time.monotonic() > deadline:
                raise PeerFailed(f"still running after {TIME_LIMIT_SECONDS} s")

    def work(rank: int) -> None:
        result = train(Fork(rank, f"{folder}/store", before_step))
        Path(folder, str(rank)).write_text(json.dumps(result))

    with tempfile.TemporaryDirectory() as folder:
        context = forks.start_processes(work, nprocs=ranks, join=False, start_method="fork")
        try:
            for _ in range(turns.count):
                for _ in range(ranks):
                    wait_until(lambda: waiting.acquire(timeout=1))
                turns.before()
                for _ in range(ranks):
                    released.release()
            wait_until(lambda: context.join(timeout=1))
        except (forks.ProcessRaisedException, forks.ProcessExitedException) as error:
            raise PeerFailed(str(error)) from None
        finally:
            for process in context.processes:
                process.kill()
        return dict(json.loads(Path(folder, "0").read_text()))
