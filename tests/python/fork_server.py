"""Runs small torch programs, each in a process of its own, for the price of one import of torch.

Each line of standard input is {"code", "env"}, and is answered by a line {"status", "output"}.
"""

import ctypes
import json
import os
import resource
import signal
import sys
import tempfile
import traceback

import torch

TIME_LIMIT_SECONDS = 60


def start(work):
    """Forks. CUDA has not been started, so the child may start it."""
    if child := os.fork():
        return child
    signal.alarm(TIME_LIMIT_SECONDS)
    status = 0
    try:
        work()
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def on_ranks(count, work):
    """Calls work(rank) in that many processes, each on its own GPU, and ends when one fails."""

    def as_rank(rank):
        torch.cuda.set_device(rank)
        work(rank)

    children = {start(lambda rank=rank: as_rank(rank)) for rank in range(count)}
    while children:
        child, status = os.wait()
        children.remove(child)
        if status != 0:
            for other in children:
                os.kill(other, signal.SIGKILL)
            raise SystemExit(f"a rank ended with status {os.waitstatus_to_exitcode(status)}")


class Nccl:
    """NCCL's C interface, for the calls that torch.distributed would never make."""

    class Id(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_char * 128),)

    class Config(ctypes.Structure):
        _fields_ = (("head", ctypes.c_char * 16), ("blocking", ctypes.c_int))

    library = ctypes.CDLL(None)
    IN_PROGRESS = 7

    @classmethod
    def new_id(cls):
        made = cls.Id()
        cls.library.ncclGetUniqueId(ctypes.byref(made))
        return made

    def __init__(self, unique_id, rank, blocking=True):
        self.handle, self.peer = ctypes.c_void_p(), 1 - rank
        config = ctypes.byref(self.Config(blocking=blocking))
        self.opened = self.library.ncclCommInitRankConfig(
            ctypes.byref(self.handle), 2, unique_id, rank, config
        )

    def state(self):
        state = ctypes.c_int()
        self.library.ncclCommGetAsyncError(self.handle, ctypes.byref(state))
        return state.value

    def call(self, name, x):
        """ncclSend or ncclRecv, in the current stream."""
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        address, size = ctypes.c_void_p(x.data_ptr()), ctypes.c_size_t(x.nbytes)
        return getattr(self.library, name)(address, size, 1, self.peer, self.handle, stream)


def answer(request):
    with tempfile.TemporaryFile("w+") as output:

        def work():
            for stream in (1, 2):
                os.dup2(output.fileno(), stream)
            os.environ.update(request["env"])
            exec(request["code"], {"torch": torch, "on_ranks": on_ranks, "Nccl": Nccl})

        status = status_of(start(work))
        output.seek(0)
        return {"status": status, "output": output.read()}


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), flush=True)
