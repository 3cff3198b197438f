"""The Python API in one process, as a notebook has it."""

import gc
import inspect
import io
import threading
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

actorpp = pytest.importorskip("actorpp")

from own_layers import DATA, MODEL, SAMPLES, Plain, assert_trains_as_torch, topology  # noqa: E402
from program import ROOT, TINY  # noqa: E402

SGD = {"name": "sgd", "lr": 0.1}
SHARDED = {"pipeline": {"stages": 2, "schedule": "zb-h1"}, "parallel": {"replicas": 2, "zero": 3}}
ONES = {"x": torch.ones(4, 2), "y": torch.ones(4, 2)}


def mse(values):
    return nn.functional.mse_loss(values["x"], values["y"])


def simple(*layers, data=None, **tables):
    model = actorpp.Model({f"l{index}": each for index, each in enumerate(layers)}, mse)
    return actorpp.Runtime(topology(**{"optimizer": SGD} | tables), model, data)


def tiny(**changes):
    tables = {}
    for name, value in (TINY | {"pipeline.device": "cpu"} | changes).items():
        *path, key = name.split(".")
        table = tables
        for word in path:
            table = table.setdefault(word, {})
        table[key] = value
    return tables


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
        partial(torch.optim.AdamW, lr=0.05, eps=1e-3, amsgrad=True),
        partial(torch.optim.NAdam, lr=0.05, eps=1e-3),
        partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.5, lr_decay=0.1),
        partial(torch.optim.RMSprop, eps=1e-3, centered=True, momentum=0.5),
        partial(torch.optim.ASGD, lr=0.1, lambd=0.1),
    ],
    ids=lambda make: make.func.__name__,
)
def test_torch_optimizers_train_shards_as_they_would_the_whole(make):
    with actorpp.Runtime(topology(**SHARDED), MODEL, DATA, optimizer=make) as runtime:
        assert_trains_as_torch(runtime, make)


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.Muon])
def test_an_optimizer_of_whole_parameters_is_refused(kind):
    with pytest.raises(actorpp.InputError, match=f"{kind.__name__} does not treat each element"):
        actorpp.Runtime(topology(), MODEL, optimizer=kind)


def test_an_optimizer_and_the_topology_may_not_disagree():
    adam = partial(torch.optim.Adam, lr=0.5)
    with pytest.raises(actorpp.InputError, match=r"optimizer\.lr: is 0\.1, and Adam has 0\.5"):
        actorpp.Runtime(topology(optimizer={"lr": 0.1}), MODEL, optimizer=adam)
    stated = topology(optimizer={"lr": 0.1})
    assert actorpp.Runtime(stated, MODEL, DATA, optimizer=torch.optim.Adam).step().lr == 0.1


def test_a_torch_optimizers_state_is_resumed_on_another_layout(tmp_path):
    def trained(folder, steps, **tables):
        stated = topology(output={"dir": tmp_path / folder}, train={"steps": steps}, **tables)
        with actorpp.Runtime(stated, MODEL, DATA, optimizer=torch.optim.NAdam) as runtime:
            runtime.train()
            return runtime.parameter("first.linear.weight")

    halfway = trained("broken", 2, **SHARDED)
    whole = trained("whole", 4)
    assert (trained("broken", 4) - whole).norm() < 1e-3 * (whole - halfway).norm()


class Pairs(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return DATA["x"][index].numpy(), DATA["y"][index].tolist()


@pytest.mark.parametrize("kind", ["pairs", "dicts", "tensors", "columns", "hub"])
def test_any_map_style_dataset(kind):
    data = {
        "pairs": Pairs,
        "dicts": lambda: [{"x": x, "y": y} for x, y in zip(*DATA.values(), strict=True)],
        "tensors": lambda: torch.utils.data.TensorDataset(*DATA.values()),
        "columns": lambda: tuple(DATA.values()),
        "hub": lambda: pytest.importorskip("datasets").Dataset.from_dict(DATA),
    }[kind]()
    with actorpp.Runtime(topology(optimizer=SGD, **SHARDED), MODEL, data) as runtime:
        assert_trains_as_torch(runtime, partial(torch.optim.SGD, lr=0.1))


def test_evaluation_gradients_and_events():
    stated = topology(optimizer=SGD, train={"steps": 2}, pipeline={"stages": 3})
    console = io.StringIO()
    runtime = actorpp.Runtime(stated, MODEL, actorpp.Data(DATA, DATA), console=console)
    events = []
    runtime.on_event(events.append)
    plain = Plain(runtime)
    logits = plain(DATA["x"])
    loss = MODEL.loss(DATA | {"x": logits})
    loss.backward()
    scores = runtime.evaluate()
    assert scores.loss == pytest.approx(loss.item())
    assert scores.accuracy * scores.tokens == pytest.approx((logits.argmax(-1) == DATA["y"]).sum())
    runtime.backward(DATA)
    torch.testing.assert_close(runtime.gradient("embed.weight"), plain.embed.weight.grad)
    assert runtime.update().step == 1
    assert runtime.train() == events[-1]
    assert [event.step for event in events if isinstance(event, actorpp.StepEvent)] == [1, 2]
    assert runtime.topology()["pipeline"]["chunks"] == 8
    assert "3 stages" in console.getvalue() and " steps/s" in console.getvalue()


def test_tensors_cross_without_a_copy():
    seen = {"made": set(), "taken": set(), "weights": set(), "updated": set()}

    def collate(items):
        batch = torch.utils.data.default_collate(items)
        seen["made"].add(batch[0].data_ptr())
        return batch

    def forward(module, values):
        seen["taken"].add(values["x"].data_ptr())
        seen["weights"].add(module.weight.data_ptr())
        values["x"] = module(values["x"])

    def update(part):
        seen["updated"].add(part.weight.data_ptr())

    model = actorpp.Model({"a": actorpp.Layer(lambda: nn.Linear(2, 2, False), forward)}, mse)
    data = actorpp.DataSource(list(zip(*ONES.values(), strict=True)), collate)
    runtime = actorpp.Runtime(topology(), model, data, optimizer=actorpp.Optimizer([], update))
    runtime.step()
    for each in seen.values():
        each.clear()
    runtime.step()
    runtime.close()
    assert seen["taken"] and seen["taken"] <= seen["made"]
    assert seen["weights"] and seen["weights"] == seen["updated"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("zero", [0, 3])
def test_a_weight_after_one_of_odd_size_is_aligned(precision, zero):
    addresses = []

    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(1))
            self.up, self.down = nn.Linear(2, 12), nn.Linear(12, 2)

        def forward(self, x):
            addresses.extend(each.weight.data_ptr() for each in (self.up, self.down))
            return self.down(self.up(x)) * self.scale

    tables = {"train": {"precision": precision}, "parallel": {"replicas": 2, "zero": zero}}
    with simple(Scaled, **tables) as runtime:
        runtime.step(ONES)
        assert {each % 16 for each in addresses} == {0}
        assert runtime.parameter_names() == [f"l0.{name}" for name in Scaled().state_dict()]


def test_given_modules_are_copied_with_their_weights_and_ties():
    layers = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True), nn.Linear(2, 2))
    layers[2].weight = layers[0].weight
    stated = topology(optimizer=SGD, pipeline={"stages": 3})
    runtime = actorpp.Runtime(stated, actorpp.Model(layers, mse))
    runtime.step(ONES)
    mse(ONES | {"x": layers(ONES["x"])}).backward()
    torch.optim.SGD(layers.parameters(), 0.1).step()
    for name, expected in layers.state_dict().items():
        torch.testing.assert_close(runtime.parameter(name), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"is_causal": True, "scale": 0.7},
        {"attn_mask": torch.eye(5, 7) < 1},
    ],
    ids=str,
)
@pytest.mark.parametrize(("keys", "key_heads"), [(5, 4), (7, 2)])
def test_attention_and_products_give_torchs_gradients(options, keys, key_heads):
    """A worker runs some of these on the library's own kernels."""

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.both = nn.Linear(6, 4 * 3), nn.Linear(6, 2 * key_heads * 3, bias=False)

        def forward(self, x):
            query = self.query(x[:, :5]).unflatten(2, (4, 3)).transpose(1, 2)
            key, value = self.both(x[:, :keys]).unflatten(2, (2, -1, 3)).permute(2, 0, 3, 1, 4)
            given = {
                name: each[:, :keys] if name == "attn_mask" else each
                for name, each in options.items()
            }
            attend = nn.functional.scaled_dot_product_attention
            return attend(query, key.contiguous(), value, enable_gqa=True, **given)

    torch.manual_seed(0)
    layer, batch = Attention(), {"x": torch.randn(6, 7, 6), "y": torch.randn(6, 4, 5, 3)}
    runtime = simple(layer, pipeline={"chunks": 2})
    runtime.backward(batch)
    mse(batch | {"x": layer(batch["x"])}).backward()
    for name, parameter in layer.named_parameters():
        torch.testing.assert_close(
            runtime.gradient(f"l0.{name}"), parameter.grad, rtol=1e-4, atol=1e-7
        )


def test_buffers_and_modes():
    class Counting(nn.BatchNorm1d):
        def __init__(self):
            super().__init__(2)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls = self.calls + self.training
            return super().forward(x)

    runtime = simple(Counting, pipeline={"chunks": 2, "recompute": True})
    runtime.step(ONES)
    runtime.evaluate(ONES)
    runtime.step(ONES)
    assert runtime.parameter("l0.calls") == 4
    assert runtime.parameter("l0.running_mean").tolist() == pytest.approx([1 - 0.9**4] * 2)


def test_a_call_lets_other_threads_run_and_refuses_theirs():
    entered, release = threading.Event(), threading.Event()

    def wait(values):
        entered.set()
        assert release.wait(60)

    runtime = simple(nn.Linear(2, 2), actorpp.Layer(forward=wait))
    stepping = threading.Thread(target=runtime.step, args=[ONES])
    stepping.start()
    assert entered.wait(60)
    with pytest.raises(actorpp.InputError, match="within another call"):
        runtime.step(ONES)
    release.set()
    stepping.join()
    assert runtime.steps_taken() == 1


def test_a_stop_saves_and_a_dropped_runtime_frees_its_folder(tmp_path):
    tables = {"output": {"dir": tmp_path}, "train": {"steps": 1000}}
    runtime = simple(nn.Linear(2, 2), data=ONES, **tables)
    stop = threading.Event()
    runtime.on_event(lambda event, of=runtime: of.steps_taken() >= 0 and stop.set())
    end = runtime.train(stop)
    assert end.interrupted and end.step <= 2
    del runtime
    gc.collect()
    assert simple(nn.Linear(2, 2), data=ONES, **tables).steps_taken() == end.step


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        raise ZeroDivisionError("on purpose")


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
def test_an_exception_in_a_backward_has_its_traceback_and_place(schedule):
    layer = actorpp.Layer(forward=lambda values: {"x": Failing.apply(values["x"])})
    runtime = simple(
        nn.Linear(2, 2), layer, pipeline={"stages": 2, "schedule": schedule, "chunks": 4}
    )
    with pytest.raises(actorpp.RunError) as caught:
        runtime.step(ONES)
    for part in "stage 1", "microbatch 0, in the backward", __file__, "ZeroDivisionError: on pu":
        assert part in str(caught.value)
    with pytest.raises(actorpp.RunError, match="on purpose"):
        runtime.step(ONES)


@pytest.mark.parametrize("kind", ["gradient", "saved tensor"])
def test_an_exception_in_a_hook_has_its_traceback(kind):
    def fail(tensor):
        return tensor * (1 / 0)

    def hooked(values):
        if kind == "saved tensor":
            with torch.autograd.graph.saved_tensors_hooks(torch.detach, fail):
                values["x"] = values["x"].sin()
        else:
            values["x"].register_hook(fail)
            values["x"] = values["x"].sin()

    with pytest.raises(actorpp.RunError, match=r"(?s)in the backward.*in fail.*ZeroDivisionError"):
        simple(nn.Linear(2, 2), actorpp.Layer(forward=hooked)).step(ONES)


class Checkpointed(nn.Linear):
    def __init__(self, dropout):
        super().__init__(2, 2)
        self.dropout = dropout

    def attend(self, x):
        heads = super().forward(x)[:, None, None]
        return nn.functional.scaled_dot_product_attention(*[heads] * 3, None, self.dropout)[:, 0, 0]

    def forward(self, x):
        return checkpoint(self.attend, x, use_reentrant=False)


def test_torchs_checkpoint_works_unless_it_would_draw_again():
    layer = Checkpointed(0)
    runtime = simple(layer)
    runtime.backward(ONES)
    mse(ONES | {"x": layer(ONES["x"])}).backward()
    torch.testing.assert_close(runtime.gradient("l0.weight"), layer.weight.grad)
    with pytest.raises(actorpp.RunError, match=r"set pipeline\.recompute"):
        simple(Checkpointed(0.5)).step(ONES)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def hooked():
    module = nn.Linear(2, 2)
    module.weight.register_hook(torch.zeros_like)
    return module


def with_optimizer(make, **table):
    return actorpp.Runtime(topology(optimizer=table), MODEL, DATA, optimizer=make)


def test_the_topologys_decay_reaches_every_parameter_of_a_torch_optimizer():
    def make(parameters, decay=0):
        trained = (each for each in parameters if each.requires_grad)
        return torch.optim.SGD(trained, 0.1, weight_decay=decay)

    assert_trains_as_torch(with_optimizer(make, weight_decay=0.5), partial(make, decay=0.5))


SHARED = nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: simple(lambda: SHARED, data=ONES).step(), "each worker needs its own"),
        (lambda: simple(lambda: 3), "gave a int; return a torch.nn.Module"),
        (lambda: simple(lambda: nn.LSTM(2, 2), data=ONES), "has a tuple as 'x'"),
        (lambda: simple(SHARED, data={"input": torch.ones(4, 2)}), "but only input"),
        (lambda: simple(SHARED, data=[{"x": "text"}]), "'x' is a list that makes no tensor"),
        (lambda: simple(SHARED, data=iter([])), "is no map-style dataset"),
        (lambda: simple(SHARED, pipeline={"stagse": 2}), "^topology: pipeline.stagse.*stages"),
        (lambda: simple(SHARED, pipeline={"stages": object()}), "pipeline.stages: is a object"),
        (lambda: simple(SHARED, parallel={"tensor": 2}), "parallel.tensor: is only for the built"),
        (lambda: simple(SHARED).step(), "Data.train is empty"),
        (lambda: simple(lambda: nn.LazyLinear(2)), "weight has no shape yet"),
        (lambda: simple(SHARED, torch.relu), r"Layer\(forward="),
        (lambda: simple(hooked()), "weight has a hook"),
        (lambda: simple(*[nn.BatchNorm1d(2)] * 2), "share the buffer running_mean"),
        (lambda: simple(SHARED, data=actorpp.DataSource(ONES, version="1")), "leave out"),
        (lambda: simple(SHARED, data=[(1, 2, 3)]), "is a list of 3"),
        (lambda: simple(SHARED).train(5), "stop is a int"),
        (lambda: actorpp.Runtime({}, actorpp.Model(Residual(SHARED), mse)), "forward of its own"),
        (lambda: actorpp.Runtime({}, replace(MODEL, loss=nn.MSELoss())), "takes two tensors"),
        (lambda: actorpp.Runtime({}, MODEL, console=True), "such as sys.stdout"),
        (lambda: with_optimizer(lambda _: torch.optim.SGD(SHARED.parameters())), "for other param"),
        (
            lambda: with_optimizer(lambda p: torch.optim.SGD([{"params": p}, {"params": []}])),
            "groups",
        ),
        (lambda: with_optimizer(lambda p: torch.optim.Adam(p, 1e-3), lr=0.1), "Adam has 0.001"),
        (lambda: actorpp.Runtime("absent.toml"), "absent.toml"),
        (lambda: actorpp.Runtime(tiny(), data=ONES), "name files in data.train"),
        (lambda: actorpp.Runtime({}, replace(MODEL, loss=None)), "Model.loss: is empty"),
        (lambda: actorpp.Runtime({}, MODEL, comm=3), "a communicator of mpi4py's"),
        (lambda: actorpp.plan(tiny(), ranks=0), "ranks: is 0"),
    ],
)
def test_bad_input(make, text):
    with pytest.raises(actorpp.InputError, match=text):
        make()


def test_a_built_in_model_trains_as_under_the_program(workspace):
    run = workspace.train(TINY | {"pipeline.stages": 2, "train.threads": 1})
    runtime = actorpp.Runtime(run.topology, overrides="pipeline.device=cpu")
    assert [runtime.step().loss for _ in run.losses] == run.losses
    saved = actorpp.Runtime(run.dir, inference=True, overrides="pipeline.device=cpu")
    tokens = []
    saved.on_token(tokens.append)
    sampling = actorpp.Sampling(max_new_tokens=5)
    assert saved.generate([3, 4], sampling) == runtime.generate([3, 4], sampling) == tokens


def test_an_objective_and_a_rebalancer():
    def sums(completions):
        return actorpp.Sums(-completions.log_probs.sum(), [completions.mask.sum()])

    objective = actorpp.Objective(sums, ["scored"], mean=actorpp.Mean.OverTokens)
    stated = tiny(**{"pipeline.stages": 2})
    own = actorpp.Runtime(stated, objective=objective, rebalancer=lambda blocks, step: [3, 1])
    usual = actorpp.Runtime(stated)
    events = []
    own.on_event(events.append)
    for _ in range(3):
        event = own.step()
        assert event.loss == pytest.approx(usual.step().loss, rel=1e-5)
    assert event.metrics == [actorpp.Metric("scored", 1)]
    (move,) = (each for each in events if isinstance(each, actorpp.RebalanceEvent))
    assert (move.from_, move.to) == ([2, 2], [3, 1])


def test_plan_and_simulate_give_what_the_program_prints(workspace):
    file = workspace.prepare(TINY).topology
    for command in "check", "simulate", "plan":
        printed = workspace.actorpp(command, file, "-n", 4, "--hardware", "h100", "--json").json()
        for given in file, tiny():
            assert getattr(actorpp, command)(given, ranks=4, hardware="h100") == printed
    assert actorpp.simulate(schedule="1f1b", stages=4, chunks=8)["makespan"] == 33


def test_a_schedule_of_ones_own():
    def one_at_a_time(request):
        kinds = actorpp.ActionKind.Forward, actorpp.ActionKind.Backward
        stages = range(request.stages)
        actions = [
            [
                actorpp.Action(kind, stage, chunk)
                for chunk in range(request.chunks)
                for kind in kinds
            ]
            for stage in stages
        ]
        return actorpp.Schedule("serial", request.chunks, list(stages), actions)

    actorpp.add_schedule("serial", one_at_a_time)
    schedule = actorpp.make_schedule("serial", actorpp.ScheduleRequest(stages=2, chunks=3))
    assert actorpp.simulate(schedule).makespan == 18
    stated = topology(optimizer=SGD, pipeline={"stages": 2, "schedule": "serial"})
    assert_trains_as_torch(actorpp.Runtime(stated, MODEL, DATA), partial(torch.optim.SGD, lr=0.1))


def test_the_stubs_and_docstrings_cover_the_package():
    stubs = (ROOT / "python/actorpp/_core.pyi").read_text()
    for name, value in vars(actorpp._core).items():
        members = vars(value) if inspect.isclass(value) else []
        for each in (each for each in [name, *members] if not each.startswith("_")):
            assert f"def {each}(" in stubs or f"class {each}:" in stubs, each
    public = [getattr(actorpp, name) for name in actorpp.__all__]
    public += [each for name, each in vars(actorpp.Runtime).items() if not name.startswith("_")]
    assert not [each for each in public if callable(each) and not each.__doc__]
