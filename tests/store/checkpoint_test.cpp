#include "store/checkpoint.hpp"

#include "store/run_folder.hpp"
#include "tests/store/small_model.hpp"
#include "tests/support/scratch.hpp"
#include "tests/support/tensor_test.hpp"

namespace actorpp::testing {
namespace {

namespace fs = std::filesystem;

const ParameterSpec matrix{.name = "layer.weight", .shape = {5, 2}};

TensorSlice slice(std::string_view slot, int64_t first, int64_t end, int base = 0) {
  return {&matrix, slot, first, counting(matrix, base).slice(0, first, end)};
}

struct Run {
  Scratch scratch;
  fs::path dir = scratch.path() / "run";
  fs::path checkpoints = dir / "checkpoints";
  std::string heard;

  std::vector<std::string> write(int step) const {
    return {write_checkpoint_part(
                dir, step, 0, {slice(weight_slot, 0, 10, step), slice("exp_avg", 7, 10, -step)}),
            write_checkpoint_part(dir, step, 1, {}),
            write_checkpoint_part(dir, step, 2, {slice("exp_avg", 0, 7, -step)})};
  }
  void publish(int step, const std::vector<std::string>& receipts, int keep = 2) const {
    publish_checkpoint(dir, {step, step - 1, step * 8L, "[train]\n", "{}", "data"}, receipts,
                       {{"tokenizer.json", "tokens"}});
    retire_checkpoints(dir, step, keep, {});
  }
  void save(int step, int keep = 2) const { publish(step, write(step), keep); }
  std::string newest() {
    const auto found = newest_checkpoint(dir, [&](const std::string& line) { heard += line; });
    return found ? found->filename().string() : "none";
  }
};

TEST_CASE("a checkpoint gives back its state and tensors, however they were sliced") {
  Run run;
  CHECK(run.newest() == "none");
  run.save(3);
  const OpenCheckpoint open = open_checkpoint(run.checkpoints / run.newest());
  CHECK(open.state.step == 3);
  CHECK(open.state.updates == 2);
  CHECK(open.state.cursor == 24);
  CHECK(open.state.topology_toml == "[train]\n");
  CHECK(open.state.config_json == "{}");
  CHECK(open.state.data_fingerprint == "data");
  CHECK(read_whole(*open.tensors, matrix).equal(counting(matrix, 3)));
  CHECK(read_whole(*open.tensors, matrix, "exp_avg").equal(counting(matrix, -3)));
  CHECK_FALSE(open.tensors->has(matrix, "exp_avg_sq"));
  CHECK(read_file(run.checkpoints / "step-3/tokenizer.json") == "tokens");
  const ParameterSpec turned{.name = matrix.name, .shape = {2, 5}};
  CHECK(mentions(refusal([&] { read_whole(*open.tensors, turned); }), "another model"));
}

TEST_CASE("old checkpoints go only once a new one is published") {
  Run run;
  run.save(9, 1);
  const auto receipts = run.write(10);
  run.write(11);
  CHECK(run.newest() == "step-9");
  run.publish(10, receipts, 1);
  CHECK(names_in(run.checkpoints) == Names{"step-10", ".step-11.partial"});
  tidy_checkpoints(run.dir, 10);
  fs::create_directory(run.checkpoints / "step-1-best");
  run.save(12);
  run.save(13);
  run.save(13);
  CHECK(names_in(run.checkpoints) == Names{"step-1-best", "step-12", "step-13"});
}

TEST_CASE("a user's files outlast the checkpoint that they were put in") {
  Run run;
  run.save(1, 1);
  run.scratch.write("run/checkpoints/step-1/scores/gsm8k.txt", "41");
  run.save(2, 1);
  CHECK(names_in(run.checkpoints) == Names{"files-of-step-1", "step-2"});
  CHECK(names_in(run.checkpoints / "files-of-step-1") == Names{"scores"});
  CHECK(read_file(run.checkpoints / "files-of-step-1/scores/gsm8k.txt") == "41");
}

TEST_CASE("a checkpoint with a gap or a lost part is not published") {
  Run run;
  run.save(1, 1);
  const auto gapped =
      write_checkpoint_part(run.dir, 2, 0, {slice(weight_slot, 0, 4), slice(weight_slot, 5, 10)});
  CHECK_THROWS_WITH_AS(run.publish(2, {gapped}, 1), doctest::Contains("gap at element 4"),
                       RunError);
  const auto receipts = run.write(3);
  fs::remove(run.checkpoints / ".step-3.partial/part-00002.safetensors");
  CHECK_THROWS_WITH_AS(run.publish(3, receipts, 1), doctest::Contains("part-00002"), RunError);
  CHECK(run.newest() == "step-1");
}

TEST_CASE("a full disk or a folder that cannot be made leaves the last checkpoint whole") {
  Run run;
  run.save(1, 1);
  fs::create_directory(run.checkpoints / ".step-2.partial");
  fs::create_symlink("/dev/full", run.checkpoints / ".step-2.partial/part-00000.safetensors");
  CHECK_THROWS_WITH_AS(run.save(2, 1), doctest::Contains("No space left"), RunError);
  run.scratch.write("run/checkpoints/.step-3.partial", "a file in the way");
  CHECK_THROWS_WITH_AS(run.save(3, 1), doctest::Contains("cannot make the folder"), RunError);
  CHECK(run.newest() == "step-1");
  CHECK(run.heard.empty());
}

TEST_CASE("any changed byte or lost file is noticed, and the checkpoint before is used") {
  Run run;
  run.save(1);
  run.save(2);
  for (const std::string& name : names_in(run.checkpoints / "step-2")) {
    CAPTURE(name);
    const fs::path file = run.checkpoints / "step-2" / name;
    const std::string sound = read_file(file);
    for (size_t position = 0; position < sound.size(); ++position) {
      std::string changed = sound;
      changed[position] ^= 1;
      run.scratch.write(file, changed);
      CHECK(run.newest() == "step-1");
    }
    run.scratch.write(file, sound.substr(0, sound.size() / 2));
    CHECK(run.newest() == "step-1");
    fs::remove(file);
    run.heard.clear();
    CHECK(run.newest() == "step-1");
    CHECK(mentions(run.heard, "step-2/" + name));
    run.scratch.write(file, sound);
    CHECK(run.newest() == "step-2");
  }
}

TEST_CASE("damaged checkpoints are set aside, and if all are damaged nothing starts") {
  Run run;
  run.save(1);
  run.save(2);
  run.scratch.write(run.checkpoints / "step-2/manifest.json", "");
  tidy_checkpoints(run.dir, 1);
  CHECK(names_in(run.checkpoints) == Names{"step-1", "damaged-step-2"});
  fs::remove(run.checkpoints / "step-1/part-00000.safetensors");
  CHECK(mentions(refusal([&] { run.newest(); }), "every checkpoint"));
}

TEST_CASE("a newer format is refused, not taken for damage") {
  Run run;
  run.save(1);
  run.save(2);
  run.scratch.write(run.checkpoints / "step-2/manifest.json",
                    R"({"format": "actorpp-checkpoint", "version": 4})");
  CHECK(mentions(refusal([&] { run.newest(); }), "Use a newer actorpp"));
}

TEST_CASE("a run's folder has one owner at a time, and the lock writes nothing") {
  Run run;
  {
    const RunLock lock(run.dir);
    CHECK(mentions(refusal([&] { const RunLock second(run.dir); }), "a live run"));
    CHECK(fs::is_empty(run.dir));
  }
  CHECK_FALSE(fs::exists(run.dir));
  const RunLock next(run.dir);
  write_file_atomically(run.dir / "note", "old");
  write_file_atomically(run.dir / "note", "new");
  CHECK(read_file(run.dir / "note") == "new");
  CHECK(names_in(run.dir) == Names{"note"});
  CHECK(mentions(refusal([&] { const RunLock lock(run.dir / "note"); }), "output.dir"));
}

}  // namespace
}  // namespace actorpp::testing
