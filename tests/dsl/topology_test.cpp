#include "actorpp/topology.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <limits>
#include <tuple>

#include "dsl/keys.hpp"
#include "dsl/settings.hpp"
#include "tests/support/scratch.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

constexpr std::string_view no_defaults = R"([model]
source = "owner/name"
init = "random"
revision = "v1"
[model.config]
hidden_size = 64
rope_scaling = { factor = 8.0, "odd key" = [1, "a\"\\\n\u007F", true] }
[model.lora]
rank = 4
alpha = 32
dropout = 0.25
targets = ["k_proj"]
[data]
train = ["a.jsonl", "../b.jsonl"]
eval = "/gone/é.jsonl"
seq_len = 64
shuffle = false
tokenizer = "/gone/tokenizer"
chat_template = "/gone/chat.jinja"
ignore_fields = ["note"]
fields = { text = "t", prompt = "p", completion = "c", messages = "m", input_ids = "i", labels = "l" }
[pipeline]
stages = 2
chunks = 3
schedule = "Mine.csv"
virtual_stages = 2
layers = [0, 1, 2, 3]
recompute = [0, 1, 0, 1]
device = "cpu"
hardware = "Card.toml"
device_map = ["cpu", "cpu"]
[parallel]
offload = { optimizer = 0.5, parameters = 0.25 }
replicas = 5
transport = "mpi"
collectives = "native"
tensor = 2
sequence = 3
sequence_mode = "ring_attn"
zero = 2
expert = 5
[moe]
balance = "bias"
coefficient = 0.5
[train]
epochs = 1.5
batch_size = 6
seed = 9223372036854775807
eval_every = 7
threads = 8
precision = "FP8"
loss_scale = 8
[fp8]
recipe = "current"
format = "e4m3"
amax_history = 13
communication = true
[optimizer]
name = "sgd"
lr = 0.1234567890123456
betas = [0, 0.5]
eps = 1e-30
momentum = 0.9
weight_decay = 2
decay_vectors = true
clip_norm = 0
schedule = "step"
warmup_steps = 9
step_size = 10
gamma = 0.5
min_lr = 0.01
[checkpoint]
every = 0
keep = 11
[supervisor]
rebalance = false
timeout = 1.5
stall_timeout = 2.5
[output]
dir = "out/"
export = false
trace = [2, 3]
ignore_steps = 12
tensorboard = true
profile = true
)";

TEST_CASE("an empty topology has the defaults") {
  const Topology topology = Topology::parse("", "/in/small.toml");
  CHECK(topology.model.random_init);
  CHECK(topology.model.config_json == "{}");
  CHECK_FALSE(topology.model.lora);
  CHECK(topology.output.dir == fs::current_path() / "runs/small");
  CHECK(differing_keys(topology, Topology()) == Names{"model.init", "output.dir"});
  CHECK(differing_keys(topology, Topology::parse(topology.to_toml(), "other.toml")).empty());
}

TEST_CASE("each key reaches its own field") {
  const Topology topology = Topology::parse(no_defaults, "/in/side/t.toml");
  const auto& [model, data, pipeline, parallel, moe, train, fp8, optimizer, checkpoint, supervisor,
               output, file, origins, dpo] = topology;
  CHECK(model.source == "owner/name");
  CHECK(model.config_json.starts_with(R"({"hidden_size":64,"rope_scaling":{"factor":8.0,)"));
  CHECK(std::tie(model.lora->rank, model.lora->alpha, model.lora->dropout) ==
        std::tuple(4, 32, 0.25));
  CHECK(data.train == std::vector<fs::path>{"/in/side/a.jsonl", "/in/b.jsonl"});
  CHECK(data.fields.at("completion") == "c");
  CHECK(std::tie(pipeline.stages, *pipeline.chunks, *pipeline.virtual_stages, *parallel.replicas) ==
        std::tuple(2, 3, 2, 5));
  CHECK(pipeline.schedule == "/in/side/Mine.csv");
  CHECK(std::get<std::vector<int>>(pipeline.layers) == std::vector{0, 1, 2, 3});
  CHECK(std::get<std::vector<int>>(pipeline.recompute) == std::vector{0, 1, 0, 1});
  CHECK(std::tie(*train.epochs, train.batch_size, train.eval_every, *train.threads) ==
        std::tuple(1.5, 6, 7, 8));
  CHECK(train.precision == Topology::Precision::Fp8);
  CHECK(fp8.recipe == Topology::Fp8::Recipe::Current);
  CHECK(fp8.format == Topology::Fp8::Format::E4m3);
  CHECK(std::tie(fp8.amax_history, fp8.communication) == std::tuple(13, true));
  CHECK(optimizer.algorithm == Topology::Algorithm::Sgd);
  CHECK(optimizer.schedule == Topology::RateSchedule::Step);
  CHECK(std::tie(optimizer.lr, optimizer.eps, optimizer.momentum, optimizer.weight_decay,
                 optimizer.clip_norm, optimizer.warmup_steps, optimizer.step_size,
                 optimizer.gamma) == std::tuple(0.1234567890123456, 1e-30, 0.9, 2, 0, 9, 10, 0.5));
  CHECK(std::tie(checkpoint.every, checkpoint.keep, supervisor.timeout_seconds,
                 output.ignore_steps) == std::tuple(0, 11, 1.5, 12));
  CHECK(output.dir == "/in/side/out");
  CHECK(output.trace == std::array<int64_t, 2>{2, 3});
  CHECK(origins.at("model.config.hidden_size") == "/in/side/t.toml:6");
  CHECK(origins.at("model.lora.rank") == "/in/side/t.toml:9");
}

TEST_CASE("to_toml keeps every key, wherever it is read again") {
  const Topology topology = Topology::parse(no_defaults, "/in/side/t.toml");
  // These keys exclude some of the others.
  const Topology rest = Topology::parse(
      no_defaults, "/in/side/t.toml",
      {"pipeline.microbatch_size=4",
       "optimizer.schedule=wsd",
       "optimizer.decay_steps=3",
       "parallel.zero=3",
       "parallel.zero_group=5",
       "parallel.zero_parameters=0.5",
       "parallel.prefetch=2",
       "parallel.memory_limit=1.5GiB",
       "parallel.offload=auto",
       "fp8.communication=all",
       "model.backend=native",
       "model.quantize=nf4",
       "model.lora.rslora=true",
       "model.lora.dora=true",
       "model.lora.modules_to_save=norm",
       "model.lora.source=/gone/adapter",
       "data.eval_fraction=0.1",
       "data.train=[{path='a.csv', weight=2}, {path='o/s', split='all', name='en', weight=1}]",
       "data.overlong=drop",
       "data.pack=true",
       "data.apply_chat_template=false",
       "data.fields={chosen='a', rejected='b', instruction='c', input='d', output='e', system='f'}",
       "train.patience=2",
       "train.objective=dpo",
       "dpo.beta=0.5",
       "optimizer.name=muon",
       "optimizer.adjust_lr=match_rms_adamw",
       "optimizer.warmup_ratio=0.1",
       "checkpoint.every=1",
       "optimizer.groups=[{match='*norm*', lr_scale=2, weight_decay=0, frozen=true, muon=false}]",
       "checkpoint.keep_best=true",
       "checkpoint.snapshot_every=2",
       "pipeline.barrier=false",
       "output.dtype=source"});
  CHECK(rest.data.train == std::vector<fs::path>{fs::current_path() / "a.csv", "o/s"});
  CHECK(rest.data.train_sources.at(1) == Topology::Data::Source{1, "all", "en"});
  CHECK(rest.optimizer.groups.at(0).weight_decay == 0);
  CHECK(differing_keys(rest, Topology::parse(rest.to_toml(), "resolved.toml")) == Names{});
  CHECK(rest.parallel.memory_limit == 3 << 29);
  Names changed = differing_keys(topology, Topology());
  std::ranges::copy(differing_keys(rest, topology), std::back_inserter(changed));
  for (const dsl::Key& key : dsl::keys()) {
    CAPTURE(key.dotted());
    CHECK(std::ranges::count(changed, key.dotted()) > 0);
  }
  const Topology again = Topology::parse(topology.to_toml(), "/elsewhere/resolved.toml");
  CHECK(differing_keys(topology, again) == Names{});
  CHECK(again.model.config_json == topology.model.config_json);
  CHECK(again.optimizer.lr == topology.optimizer.lr);
}

TEST_CASE("Muon's momentum is torch.optim's unless one is given") {
  CHECK(Topology::parse("optimizer.name = 'muon'", "t.toml").optimizer.momentum == 0.95);
  const Topology still = Topology::parse("optimizer = {name = 'muon', momentum = 0}", "t.toml");
  CHECK(Topology::parse(still.to_toml(), "t.toml").optimizer.momentum == 0);
  Topology built;
  built.optimizer.algorithm = Topology::Algorithm::Muon;
  CHECK(Topology::parse(built.to_toml(), "t.toml").optimizer.momentum == 0.95);
}

TEST_CASE("differing keys are named, and their values printed") {
  const Topology before = Topology::parse("[model.config]\nn_layer = 2", "t.toml");
  const Topology after = Topology::parse(
      "", "t.toml", {"optimizer.lr=1", "data.fields.text=body", "model.config.n_layer=3"});
  CHECK(differing_keys(before, after) ==
        Names{"data.fields.text", "model.config.n_layer", "optimizer.lr"});
  CHECK(value_text(before, "optimizer.lr") == "0.0003");
  CHECK(value_text(before, "data.fields.text") == "unset");
  CHECK(value_text(after, "data.fields.text") == "\"body\"");
}

TEST_CASE("a BOM, CRLF and the letter case of words change nothing") {
  const Topology clean = Topology::parse(
      "[data]\ntrain='random'\ntokenizer='bytes'\n[optimizer]\nname='sgd'\nschedule='cosine'\n"
      "[pipeline]\nschedule='zb-h1'\nlayers='even'\n[model.config]\nmodel_type='gpt2'",
      "t.toml");
  const Topology saved = Topology::parse(
      "\xEF\xBB\xBF[data]\r\ntrain='Random'\r\ntokenizer='BYTES'\r\n\r\n[optimizer]\r\n"
      "name='SGD'\r\nschedule='Cosine'\r\n[pipeline]\r\nschedule='ZB-H1'\r\nlayers='Even'\r\n"
      "chunks='AUTO'\r\n[model.config]\r\nmodel_type='GPT2'\r\n",
      "t.toml");
  CHECK(clean.data.random);
  CHECK(clean.optimizer.schedule == Topology::RateSchedule::Cosine);
  CHECK(differing_keys(clean, saved) == Names{});
}

TEST_CASE("--set takes TOML or a bare word, and the last one counts") {
  const Topology topology = Topology::parse(
      "[model.config]\nrope = { kind = 'linear', factor = 2 }\n[data]\neval = 'e.txt'",
      "/in/t.toml",
      {"pipeline.stages=2", "pipeline.stages = 3", "pipeline.schedule=1f1b", "data.shuffle=False",
       "pipeline.layers=[1,2,3]", "model.config.rope.factor=4", "data.train=a=b.txt",
       "output.dir=2024", "model.lora.rank=2", "output.trace=true"});
  CHECK(topology.pipeline.stages == 3);
  CHECK(topology.origins.at("pipeline.stages") == "--set");
  CHECK_FALSE(topology.data.shuffle);
  CHECK(std::get<std::vector<int>>(topology.pipeline.layers) == std::vector{1, 2, 3});
  CHECK(topology.model.config_json == R"({"rope":{"factor":4,"kind":"linear"}})");
  CHECK(topology.data.train.at(0) == fs::current_path() / "a=b.txt");
  CHECK(topology.data.eval.at(0) == "/in/e.txt");
  CHECK(topology.output.dir == fs::current_path() / "2024");
  CHECK(topology.model.lora->rank == 2);
  CHECK(topology.output.trace->back() == std::numeric_limits<int64_t>::max());
}

TEST_CASE("offload is a word or two fractions") {
  const auto fractions = [](const std::string& assignment) {
    const Topology set = Topology::parse("", "t.toml", {assignment});
    const Topology::Offload offload = Topology::parse(set.to_toml(), "t.toml").parallel.offload;
    return std::pair(offload.optimizer, offload.parameters);
  };
  CHECK(fractions("parallel.offload=none") == std::pair(0.0, 0.0));
  CHECK(fractions("parallel.offload=optimizer") == std::pair(1.0, 0.0));
  CHECK(fractions("parallel.offload=all") == std::pair(1.0, 1.0));
  CHECK(fractions("parallel.offload={optimizer=1,parameters=0.5}") == std::pair(1.0, 0.5));
  CHECK(fractions("parallel.offload.parameters=0.25") == std::pair(0.0, 0.25));
}

TEST_CASE("--set of steps replaces the file's epochs, and the reverse") {
  const Topology by_steps = Topology::parse("train.epochs = 2", "t.toml", {"train.steps=5"});
  CHECK(by_steps.train.steps == 5);
  CHECK_FALSE(by_steps.train.epochs);
  CHECK(Topology::parse("train.steps = 5", "t.toml", {"train.epochs=2"}).train.epochs == 2);
}

TEST_CASE("a source is a folder if there is one, and otherwise a hub name") {
  const testing::Scratch scratch;
  scratch.write("owner/local/config.json", "{}");
  const auto source = [&](const std::string& name) {
    return Topology::load(scratch.write("t.toml", "model.source = '" + name + "'")).model.source;
  };
  CHECK(source("owner/local/") == fs::canonical(scratch.path() / "owner/local"));
  CHECK(source("owner/Remote-1.5B") == "owner/Remote-1.5B");
  CHECK(source("/gone/model") == "/gone/model");
  CHECK(source("./gone") == fs::canonical(scratch.path()) / "gone");
  CHECK(source("a/b/c") == fs::canonical(scratch.path()) / "a/b/c");
  CHECK(testing::refusal([&] { source("owner/local/config.json"); }).find("is a file") !=
        std::string::npos);
}

TEST_CASE("a later refusal points at the key's line, or at the file for a default") {
  const Topology topology = Topology::parse("\n[pipeline]\nstages = 3", "t.toml");
  CHECK(testing::refusal([&] { topology.refuse("pipeline.stages", "no"); }) ==
        "t.toml:3: pipeline.stages: no");
  CHECK(testing::refusal([&] { topology.refuse("train.seed", "no"); }) == "t.toml: train.seed: no");
}

}  // namespace
}  // namespace actorpp
