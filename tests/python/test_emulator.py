"""The emulated GPU itself: right programs get the CPU's values, and planted faults are caught."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest

from layouts import layout
from program import EMULATE_GPU, ROOT, TINY, needs_emulator

pytestmark = needs_emulator
CAUGHT, RAISED = -signal.SIGABRT, 1
TWOS, NANS = "[2.0, 2.0]", "[nan, nan]"


@pytest.fixture(scope="module")
def expect():
    """Checks a torch program's exit status, and a part of what it prints."""
    command = [EMULATE_GPU, "--gpus", "3", sys.executable, ROOT / "tests/python/fork_server.py"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:

        def check(code, status=0, text="", **settings):
            env = {f"EMULATED_{name.upper()}": str(value) for name, value in settings.items()}
            request = {"code": textwrap.dedent(code), "env": env}
            print(json.dumps(request), file=server.stdin, flush=True)
            result = json.loads(server.stdout.readline())
            assert (result["status"], text in result["output"]) == (status, True), result["output"]

        yield check


def test_torch_trains_as_on_the_cpu(expect):
    expect("""
        import copy
        nn = torch.nn
        torch.manual_seed(0)
        first = nn.Sequential(
            nn.Embedding(50, 16), nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True),
            nn.Conv1d(6, 6, 3, padding=1), nn.RMSNorm(16), nn.Linear(16, 50))
        tokens = torch.randint(50, (3, 2, 4, 6))
        def train(device):
            model, losses = copy.deepcopy(first).to(device), []
            for inputs, targets in tokens.to(device):
                scored = targets > 9
                losses.append(nn.functional.cross_entropy(model(inputs)[scored], targets[scored]))
                for weight, gradient in zip(
                        model.parameters(), torch.autograd.grad(losses[-1], model.parameters())):
                    weight.data.sub_(gradient, alpha=0.1)
            return [x.detach().cpu() for x in (*losses, *model.parameters())]
        for ours, right in zip(train("cuda"), train("cpu")):
            assert ours.allclose(right, rtol=1e-5, atol=1e-6)
    """)


@pytest.mark.parametrize(
    "function",
    [
        "(torch.view_as_complex(x.view(-1, 2)) * torch.view_as_complex(y.view(-1, 2))).imag",
        "torch.linalg.solve_triangular(x[0], y[0], upper=False, unitriangular=True)",
        "torch.linalg.solve_triangular(x, y, upper=False, unitriangular=True)",
    ],
)
def test_gradients_are_the_cpus(expect, function):
    expect(f"""
        given = torch.randn(2, 12, 4, 4, generator=torch.Generator().manual_seed(0))
        def gradients(device):
            x, y = (each.to(device).requires_grad_() for each in given)
            return [each.cpu() for each in torch.autograd.grad({function}.sin().sum(), (x, y))]
        torch.testing.assert_close(gradients("cuda"), gradients("cpu"))
    """)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_draws_follow_the_cuda_generator_into_the_backward(expect, dtype):
    """Attention is linear in its values, so this sum is that of the outputs under the same mask."""
    expect(f"""
        F = torch.nn.functional
        q, k, v = torch.rand(3, 2, 2, 9, 8).to("cuda", torch.{dtype})
        v.requires_grad_()
        def draw(seed):
            torch.cuda.manual_seed(seed)
            return [F.dropout(F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)) for _ in "12"]
        (a, b), (again, _), (other, _) = draw(1), draw(1), draw(2)
        assert a.equal(again) and not a.equal(b) and not a.equal(other)
        weights = torch.randn_like(a)
        (gradient,) = torch.autograd.grad(a, v, weights)
        assert abs((gradient * v).float().sum() - (a * weights).float().sum()) < 0.3
    """)


TWO_STREAMS = """
    side, x = torch.cuda.Stream(), torch.ones(2, device="cuda")
    {wait}
    with torch.cuda.stream(side): y = x * 2
    {record}
    del x
    z = torch.zeros(2, device="cuda")
    torch.cuda.synchronize()
    print(y.tolist())
"""
WAIT, RECORD = "side.wait_stream(torch.cuda.current_stream())", "x.record_stream(side)"


def test_races_between_streams(expect):
    expect(TWO_STREAMS.format(wait=WAIT, record=RECORD), 0, TWOS)
    expect(TWO_STREAMS.format(wait="", record=RECORD), CAUGHT, "race: aten::mul.Tensor reads")
    expect(
        TWO_STREAMS.format(wait=WAIT, record=""),
        CAUGHT,
        "race: an allocation writes 8 bytes",
    )


def test_the_host_sees_only_what_it_has_waited_for(expect):
    download = "y = (torch.ones(2, device='cuda') * 2).to('cpu', non_blocking=True)\n"
    expect(download + "torch.cuda.synchronize(); print(y.tolist())", 0, TWOS)
    expect(download + "print(y.tolist())", 0, NANS)
    upload = "x = torch.ones(2).pin_memory(); y = x.cuda(non_blocking=True); x.fill_(2)\n"
    expect(upload + "print(y.tolist())", 0, TWOS)


def test_fresh_and_reused_memory_is_poison(expect):
    expect("torch.ones(2, device='cuda'); print(torch.empty(2, device='cuda').tolist())", 0, NANS)


def test_the_host_cannot_read_device_memory(expect):
    read = "import ctypes; ctypes.string_at(torch.ones(4, device='cuda').data_ptr(), 4)"
    expect(read, -signal.SIGSEGV)


def test_memory_runs_out_at_an_h100s_size(expect):
    allocate = "torch.empty({} << 30, dtype=torch.uint8, device='cuda')"
    expect(allocate.format(78), values=0)
    expect(allocate.format(79), RAISED, "CUDA out of memory", values=0)


GRAPH = """
    import threading
    x, pinned, done = torch.zeros(2, device="cuda"), torch.ones(2).pin_memory(), torch.cuda.Event()
    done.record()
    def elsewhere(work):
        thread = threading.Thread(target=work)
        thread.start(); thread.join()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="{mode}"):
        y = x.add_(1) * 1
        {inside}
    {after}
    graph.replay(); graph.replay()
    print(y.tolist())
"""


def graph(inside="", after="", mode="thread_local"):
    return GRAPH.format(inside=inside, after=after, mode=mode)


def test_a_graph_runs_at_each_replay_and_not_in_its_capture(expect):
    expect(graph(), 0, TWOS)
    on_a_side_stream = "with torch.cuda.stream(torch.cuda.Stream()): x.zero_()"
    expect(graph(after=on_a_side_stream), CAUGHT, "race: aten::add_.Tensor")


def test_a_capture_refuses_waits_and_queries(expect):
    for call in ("y.tolist()", "torch.cuda.synchronize()", "done.query()"):
        expect(graph(call), RAISED, "capture")
    expect(graph("done.query()", mode="relaxed"), 0, TWOS)
    expect(graph("elsewhere(done.query)"), 0, TWOS)
    expect(graph("elsewhere(done.query)", mode="global"), RAISED, "capture")


def test_a_graph_reads_host_memory_at_each_replay(expect):
    upload = "y.copy_({}, non_blocking=True)"
    expect(graph(upload.format("pinned"), "pinned.fill_(2)"), 0, TWOS)
    free = "del pinned; torch.cuda.synchronize(); torch._C._host_emptyCache()"
    expect(graph(upload.format("pinned"), free + "; torch._C._host_emptyCache()"), CAUGHT, "freed")
    expect(graph(upload.format("torch.ones(2)")), RAISED, "unless the CPU tensor is pinned")


FLASH = """
    def new(width=16, dtype=torch.bfloat16, device="cuda"):
        return torch.ones(6, 2, width, dtype=dtype, device=device)
    starts = torch.tensor([0, 2, 6], dtype=torch.int32, device="cuda")
    q = k = new(); longest = 4
    {}
    torch.ops.aten._flash_attention_forward(
        q, k, k, starts, starts, longest, longest, 0.0, True, False)[0].cpu()
"""
EFFICIENT = """
    aten = torch.ops.aten
    x = torch.ones(1, 5, 2, 8, device="cuda")
    out, lse, seed, offset, _, _ = aten._efficient_attention_forward(
        x, x, x, None, None, None, None, None, 0.0, 0, True)
    bias = None
    {}
    aten._efficient_attention_backward(
        out, x, x, x, bias, out, None, None, 5, 5, lse, 0.0, seed, offset, 0, False)[0].cpu()
"""
SCALED_MM = """
    def new(rows, columns, dtype=torch.float8_e4m3fn):
        return torch.ones(rows, columns, device="cuda").to(dtype)
    a, b, one = new(3, 32), new(16, 32).t(), torch.ones((), device="cuda")
    {}
    print(torch._scaled_mm(a, b, one, one * 2, out_dtype=torch.float32).unique().tolist())
"""
# Factors of ones, whose scales all differ. LibTorch checks their strides.
BLOCKS = """
    F, Blocks = torch.nn.functional, torch.nn.functional.ScalingType
    rows, fast, offset = 8, False, 0
    {}
    a, b = (torch.ones(n, 256, device="cuda").to(torch.float8_e4m3fn) for n in (rows, 256))
    of_a = torch.arange(2.0 * rows + 4).cuda()[offset : offset + 2 * rows].view(2, rows).t()
    of_b = torch.tensor([[1.0, 10, -1, -1], [100, 1000, -1, -1]]).cuda().t()
    product = F.scaled_mm(a, b.t(), of_a, Blocks.BlockWise1x128, of_b, Blocks.BlockWise128x128,
                          output_dtype=torch.float32, use_fast_accum=fast)
    print((product[1, ::128] / 128).tolist())
"""
MISALIGNED = "new(17).flatten()[1:193].view(6, 2, 16)"
REFUSALS = {
    "flash in fp32": (FLASH, "q = k = new(dtype=torch.float32)", RAISED, "only support fp16"),
    "flash, heads of 12": (FLASH, "q = k = new(12)", RAISED, "multiple of 8"),
    "flash, heads of 264": (FLASH, "q = k = new(264)", RAISED, "at most 256"),
    "flash, misaligned": (FLASH, f"q = {MISALIGNED}", CAUGHT, "16 bytes at a time"),
    "flash, a short grid": (FLASH, "longest = 3", CAUGHT, "longer than the stated maximum"),
    "flash, another GPU": (FLASH, "k = new(device='cuda:1')", RAISED, "cuda:1"),
    "efficient, padding": (EFFICIENT, "lse[:, :, 5:] = 0", CAUGHT, "needs infinity"),
    "efficient, strided out": (
        EFFICIENT,
        "out = out.repeat(1, 1, 2, 1)[:, :, :2]",
        CAUGHT,
        "out as dense",
    ),
    "efficient, bias rows": (
        EFFICIENT,
        "bias = x.new_zeros(1, 2, 5, 5)",
        RAISED,
        "not correctly aligned",
    ),
    "efficient, a host operand": (EFFICIENT, "lse = lse.cpu()", RAISED, "an operand on cpu"),
    "efficient, another GPU": (EFFICIENT, "lse = lse.to('cuda:1')", RAISED, "an operand on cuda:1"),
    "fp8, a width of 24": (SCALED_MM, "a, b = new(3, 24), new(16, 24).t()", RAISED, "by 16"),
    "fp8, rows by rows": (SCALED_MM, "b = new(32, 16)", RAISED, "column-major"),
    "fp8, both e5m2": (
        SCALED_MM,
        "a, b = (x.to(torch.float8_e5m2) for x in (a, b))",
        RAISED,
        "two Float8_e5m2",
    ),
    "fp8, misaligned": (
        SCALED_MM,
        "a = new(4, 32).flatten()[8:104].view(3, 32)",
        CAUGHT,
        "16 bytes",
    ),
    "blocks, 6 rows": (BLOCKS, "rows = 6", CAUGHT, "a multiple of 8 rows"),
    "blocks, misaligned": (BLOCKS, "offset = 1", CAUGHT, "aligned to 16 bytes"),
    "blocks, fast": (BLOCKS, "fast = True", RAISED, "fast accum"),
    "a sum across GPUs": (
        "{}",
        "torch.ones(2).cuda(0) + torch.ones(2).cuda(1)",
        RAISED,
        "same device",
    ),
    "an index out of range": (
        "{}",
        "torch.ones(2).cuda().take(torch.tensor([2]).cuda()).cpu()",
        CAUGHT,
        "out of range",
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refuses_what_the_kernel_refuses(expect, name):
    program, fault, status, text = REFUSALS[name]
    expect(program.format(fault), status, text)


def test_those_programs_pass_without_a_fault_on_a_gpu_that_is_new_enough(expect):
    expect(EFFICIENT.format(""))
    expect(FLASH.format(""), capability=80)
    expect(FLASH.format(""), RAISED, "Ampere", capability=75)
    expect(SCALED_MM.format(""), 0, "[64.0]", capability=89)
    expect(SCALED_MM.format(""), RAISED, "compute capability", capability=80)
    expect(BLOCKS.format(""), 0, "[91.0, 9100.0]")
    expect(BLOCKS.format(""), RAISED, "SM90", capability=100)


def test_collectives_between_three_processes(expect, tmp_path):
    expect(f"""
        import torch.distributed as dist
        def work(rank):
            dist.init_process_group("nccl", "file://{tmp_path}/store", world_size=3, rank=rank)
            def mine(dtype=torch.float32): return (torch.arange(3) + 10 * rank).to("cuda", dtype)
            def after(call, x, *arguments, **options):
                call(x, *arguments, **options)
                return x.tolist()
            assert after(dist.all_reduce, mine(torch.bfloat16)) == [30, 33, 36]
            assert after(dist.all_reduce, mine(torch.float16) * 2000)[::2] == [6e4, torch.inf]
            assert after(dist.broadcast, mine(torch.uint8), 2) == [20, 21, 22]
            assert after(dist.all_reduce, mine(torch.int64), dist.ReduceOp.MAX) == [20, 21, 22]
            assert after(dist.broadcast, mine(), 1) == [10, 11, 12]
            assert after(dist.reduce, mine(), 2, dist.ReduceOp.AVG)[0] == [0, 10, 10][rank]
            assert after(dist.reduce_scatter_tensor, mine()[:1], mine()) == [30 + 3 * rank]
            assert after(dist.all_gather_into_tensor, mine(), mine()[1:2]) == [1, 11, 21]
            assert after(dist.all_to_all_single, mine(), mine()) == [rank, 10 + rank, 20 + rank]
            dist.destroy_process_group()
        on_ranks(3, work)
    """)


PAIR = """
    import os, time
    first, second = Nccl.new_id(), Nccl.new_id()
    def work(rank):
        x = torch.full((2,), 2.0 - rank, device="cuda")
{}
    on_ranks(2, work)
"""


def on_two_ranks(code):
    return PAIR.format(textwrap.indent(textwrap.dedent(code), " " * 8))


def test_a_transfer_ends_only_when_its_match_runs_and_holds_up_the_next(expect):
    """Both ranks send on one communicator, and then receive on the other."""
    expect(
        on_two_ranks("""
            links = [Nccl(first, rank), Nccl(second, rank)]
            for index, link in enumerate(links):
                link.call("ncclSend" if index == rank else "ncclRecv", x)
            assert x.tolist() == [2, 2]
            y = x.clone()
            torch.cuda.synchronize()
            links[rank].call("ncclSend", x)
            with torch.cuda.stream(side := torch.cuda.Stream()):
                links[1 - rank].call("ncclRecv", y)
            time.sleep(0.3)
            assert not side.query() and not torch.cuda.current_stream().query()
        """)
    )


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("x = x[:1 + rank]", "do not match: a transfer of"),
        ("x = x.cpu()", "not of its communicator's GPU"),
        ("torch.cuda.set_stream(torch.cuda.Stream())", "race: NCCL's"),
        ("link.library.ncclCommAbort(link.handle)", "was aborted or destroyed"),
    ],
)
def test_a_transfer_that_nccl_forbids(expect, fault, text):
    code = f"""
        link = Nccl(first, rank)
        {fault}
        link.call("ncclRecv" if rank else "ncclSend", x)
        torch.cuda.synchronize()
    """
    expect(on_two_ranks(code), RAISED, text)


@pytest.mark.parametrize("keeps", [True, False])
def test_a_buffer_that_is_freed_while_a_transfer_needs_it(expect, keeps):
    code = f"""
        link = Nccl(first, rank)
        name = "ncclRecv" if rank else "ncclSend"
        link.call(name, x)
        torch.cuda.synchronize()
        time.sleep(0.5 * rank)
        with torch.cuda.stream(side := torch.cuda.Stream()):
            link.call(name, x)
        if {keeps} or rank:
            x.record_stream(side)
        del x
        torch.zeros(2, device="cuda")
        torch.cuda.synchronize()
    """
    expect(
        on_two_ranks(code), *((0,) if keeps else (RAISED, "not ordered after NCCL's send reads"))
    )


def test_two_ranks_on_one_gpu_are_refused(expect):
    expect(on_two_ranks("torch.cuda.set_device(0); assert Nccl(first, rank).opened == 5"))


def test_a_non_blocking_communicator_takes_no_call_until_it_is_ready(expect):
    expect("""
        x = torch.ones(2, device="cuda")
        link = Nccl(Nccl.new_id(), 0, blocking=False)
        assert link.opened == link.state() == Nccl.IN_PROGRESS
        assert link.call("ncclSend", x) == 4
        assert link.library.ncclCommAbort(link.handle) == 0
    """)


def test_a_training_whose_waits_are_forgotten_is_caught(workspace):
    workspace.emulate(1)
    run = workspace.train(TINY | layout(2), env={"EMULATED_FORGET_WAITS": "1"}, status=None)
    assert run.outcome.status != 0
    assert "emulated GPU: race" in run.outcome.stderr


def test_counts_of_a_known_program(tmp_path):
    code = """
import torch
x = torch.ones(1 << 20, device="cuda")
assert (x + x).sum().item() == 1
"""
    command = [EMULATE_GPU, "--no-values", "--counts=c.jsonl", "sh", "-c", '"$0" -c "$1"; true']
    subprocess.run([*command, sys.executable, code], cwd=tmp_path, check=True)
    counts = json.loads((tmp_path / "c.jsonl").read_text())
    assert counts.pop("peak_bytes") == pytest.approx(8 << 20, rel=0.001)
    assert counts.items() >= {"launches": 3, "syncs": 1, "communicators": 0}.items()
    assert counts["nccl"] == {}


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "no command was given"),
        (["--gpus", "0", "true"], "--gpus is '0'; give a whole number from 1 to 16"),
        (["--gpus"], "--gpus is ''"),
        (["--gpu", "2", "true"], "unknown option --gpu"),
        (["--counts", "/absent/c.jsonl", "true"], "name a file that can be written"),
    ],
)
def test_a_bad_command_line_is_refused(arguments, text):
    done = subprocess.run([EMULATE_GPU, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count(text)) == (2, 1)
