#include <random>

#include "tests/dsl/refused.hpp"

namespace actorpp {
namespace {

using testing::check_refused;

std::string repeated(const std::string& text, int times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

TEST_CASE("the keys of fine-tuning are refused where they cannot work") {
  check_refused("model.quantize = 'nf4'", {"model.quantize", "[model.lora]"});
  check_refused("data.train = [{path = 'a', weight = 1}, 'b']", {"each"});
  check_refused("data.train = [{path = 'a', weight = 0}]", {"data.train.weight"});
  check_refused("data.train = [{pth = 'a'}]", {"did you mean path"});
  check_refused("data.train = [{weight = 1}]", {"no path"});
  check_refused("data.train = {path = 'a/b', name = 'en'}", {"split"});
  check_refused("data.eval = [{path = 'a', weight = 1}]", {"weight"});
  check_refused("data = {train = 'a', eval = 'b', eval_fraction = 0.1}", {"data.eval is given"});
  check_refused("data = {train = 'random', eval_fraction = 0.1}", {"data.train"});
  check_refused("optimizer = {warmup_steps = 1, warmup_ratio = 0.1}", {"warmup_steps is given"});
  check_refused("[[optimizer.groups]]\nlr_scale = 2", {"no glob"});
  check_refused("[[optimizer.groups]]\nmatch = '*'\nlr = 2", {"lr_scale"});
  check_refused("[optimizer.groups]\nmatch = '*'", {"[[optimizer.groups]]"});
  check_refused("dpo.beta = 0.2", {"train.objective"});
  check_refused("train.patience = 2", {"train.eval_every"});
  check_refused("checkpoint = {every = 0, keep_best = true}", {"checkpoint.every"});
  check_refused("model.lora.source = '/gone'", {"/gone/adapter_config.json"});
}

TEST_CASE("an unknown key is refused with the nearest right one") {
  check_refused("[pipeline]\nstgaes = 2", {"t.toml:2: pipeline.stgaes:", "pipeline.stages?"});
  check_refused("[pipeline]\nStages = 2", {"t.toml:2", "lower case: write stages"});
  check_refused("[train]\nlr = 1", {"t.toml:2", "optimizer.lr"});
  check_refused("[train]\nwarmup = 1", {"optimizer.warmup_steps"});
  check_refused("stages = 2", {"t.toml:1", "pipeline.stages"});
  check_refused("[train]\nmomentous_occasion = 1", {"unknown key", "[train] has steps, epochs"});
  check_refused("[data]\nfields = { promt = 'q' }", {"data.fields.prompt?"});
  check_refused("[model.confg]\na = 1", {"t.toml:1", "model.config?"});
  check_refused("[model]\nhidden_size = 1", {"[model.config]"});
  check_refused("\n[Pipline]\nstages = 2", {"t.toml:2", "[pipeline]?"});
  check_refused("[lora]\nrank = 2", {"[model.lora]?"});
  check_refused("[quantization]", {"unknown table", "[optimizer]"});
  check_refused("[train]\nbf16 = true", {"use train.precision"});
  check_refused("'model.lora' = {}", {"unknown table"});
  check_refused("", {"--set: pipeline.chunk:", "pipeline.chunks?"}, {"pipeline.chunk=2"});
}

TEST_CASE("other tools' names are answered with ours") {
  check_refused("pipeline.num_microbatches = 2", {"use pipeline.chunks"});
  check_refused("pipeline.n_chunks = 2", {"use pipeline.chunks"});
  check_refused("pipeline.num_model_chunks = 2", {"use pipeline.virtual_stages"});
  check_refused("parallel.PP = 2", {"use pipeline.stages"});
  check_refused("parallel.tp = 2", {"use parallel.tensor"});
  check_refused("parallel.context_parallel_size = 2", {"use parallel.sequence,", "ring_attn"});
  check_refused("parallel.sequence_parallel = true", {"parallel.sequence_mode", "split_gather"});
  check_refused("[zero_optimization]\nstage = 2", {"unknown table", "use parallel.zero"});
  check_refused("optimizer.cpu_offload = true", {"use parallel.offload"});
  check_refused("train.mbs = 2", {"train.batch_size", "pipeline.chunks"});
}

TEST_CASE("a value of the wrong type or size is refused with what the key takes") {
  check_refused("[pipeline]\nstages = '4'", {"t.toml:2", "a whole number", "the text \"4\""});
  check_refused("pipeline.stages = 2.0", {"not 2.0"});
  check_refused("pipeline.stages = 0", {"from 1 to 4096, not 0"});
  check_refused("pipeline.stages = 4097", {"from 1 to 4096, not 4097"});
  check_refused("pipeline.chunks = 65537", {"65536, or \"auto\""});
  check_refused("pipeline.layers = [\n1,\n-1]", {"t.toml:3", "not -1"});
  check_refused("pipeline.layers = []", {"a list of 0"});
  check_refused("pipeline.recompute = 1", {"true, false, or a list"});
  check_refused("parallel.offload = true", {"\"optimizer\", \"all\", or fractions"});
  check_refused("parallel.offload = { optimizer = 1.5 }", {"from 0 to 1", "not 1.5"});
  check_refused("parallel.offload = { params = 1 }", {"no key \"params\"", "\"parameters\""});
  check_refused("optimizer.lr = nan", {"not nan"});
  check_refused("optimizer.lr = inf", {"not inf"});
  check_refused("optimizer.betas = [0.9, 1]", {"below 1"});
  check_refused("optimizer.betas = 0.9", {"two numbers"});
  check_refused("optimizer.name = 'adam'", {"Did you mean \"adamw\"?"});
  check_refused("output.trace = [5, 4]", {"first_step <= last_step"});
  check_refused("output.dir = ''", {"a folder"});
  check_refused("data.train = []", {"a list of files"});
  check_refused("model.config.eps = nan", {"model.config.eps", "finite"});
  check_refused("model = 'gpt2'", {"must be a table"});
  check_refused("[[pipeline]]", {"must be a table"});
  CHECK(Topology::parse("pipeline = { stages = 4096, chunks = 65536 }", "t").pipeline.chunks ==
        65536);
}

TEST_CASE("keys that contradict each other are refused") {
  check_refused("[train]\nsteps = 1\nepochs = 1", {"t.toml:3", "t.toml:2", "remove one"});
  check_refused("", {"remove one"}, {"train.steps=1", "train.epochs=1"});
  check_refused("model.init = 'pretrained'", {"model.source"});
  check_refused("optimizer.schedule = 'step'", {"step_size"});
  check_refused("optimizer.momentum = 0.9", {"sgd"});
}

TEST_CASE("bad syntax is refused with its line") {
  check_refused("[pipeline]\r\nschedule = gpipe\r\n",
                {"t.toml:2", "`schedule = gpipe`", "\"text\""});
  check_refused("[train]\nseed = 1\nseed = 2", {"t.toml:3", "each key once"});
  check_refused("[train]\rseed = 1\r", {"CR alone"});
  check_refused("[data]\ntrain = 'cut", {"t.toml:2"});
  for (const char* header : {"[", "[.a]", "[=]", "[[]]", "[\n", "[#", "a = [}", "a = {,}"}) {
    check_refused(header, {"t.toml:1"});
  }
  check_refused(std::string("\xFF\xFE[\0a\0]\0", 8), {"UTF-16", "UTF-8"});
  check_refused("# caf\xE9 au lait\n", {"save the file as UTF-8"});
  check_refused("", {"--set stages", "table.key=VALUE"}, {"stages"});
  check_refused("", {"shell"}, {"data.train=[a.txt,b.txt]"});
  check_refused("train.seed = 1", {"seed is not a table"}, {"train.seed.x=1"});
}

TEST_CASE("deep nesting and long text are refused in a short message") {
  check_refused("\n" + repeated("a.", 500'000) + "a = 1", {"t.toml:2", "32 deep"});
  check_refused("[" + repeated("'='.", 100'000) + "a]", {"32 deep"});
  check_refused("a = " + repeated("[", 100'000), {"32 deep"});
  check_refused(repeated("é", 100'000) + " = 1", {"t.toml:1"});
  check_refused("train." + repeated("k", 100'000) + " = 1", {"unknown key"});
  check_refused("", {"--set"}, {repeated("a.", 100'000) + "a=1"});
  const std::string dots = repeated(".[", 50);
  CHECK(Topology::parse("# " + dots + "\noutput.dir = \"/\\\"" + dots + "\"", "t").output.dir ==
        "/\"" + dots);
}

TEST_CASE("a file that is missing, a folder or huge is refused") {
  const testing::Scratch scratch;
  const auto message = [](const std::filesystem::path& file) {
    return testing::refusal([&] { Topology::load(file); });
  };
  CHECK(message(scratch.path() / "gone.toml").find("gone.toml: cannot open") != std::string::npos);
  CHECK(message(scratch.path()).find("is a folder") != std::string::npos);
  CHECK(message(scratch.write("huge.toml", std::string(5 << 20, '\n'))).find("4 MiB") !=
        std::string::npos);
}

TEST_CASE("a damaged topology is either read or refused as input") {
  const std::string whole =
      Topology::parse("", "t", {"pipeline.device_map=0:0-3,1:3-12", "model.config.a={b=[1.5]}"})
          .to_toml();
  const std::string_view marks = "[]{}=.,\"'#\n -:0\\e";
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::string text = whole;
    text[random() % text.size()] = marks[random() % marks.size()];
    if (trial % 4 == 0) text.resize(random() % text.size());
    const std::string message = testing::refusal([&] { Topology::parse(text, "t.toml"); });
    CAPTURE(text);
    REQUIRE((message.empty() || message.starts_with("t.toml:")));
  }
}

}  // namespace
}  // namespace actorpp
