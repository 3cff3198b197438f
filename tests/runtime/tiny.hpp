#pragma once

#include <ATen/ops/cat.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "actorpp/mpi.hpp"
#include "tests/support/scratch.hpp"

namespace actorpp::testing {

using Settings = std::vector<std::string>;

/// Four workers, so that 1, 2 or 4 ranks can run it.
inline Topology tiny(const Settings& settings = {}) {
  return Topology::parse(R"(
model.config = { model_type = "llama", vocab_size = 256, hidden_size = 16, intermediate_size = 24, num_hidden_layers = 4, num_attention_heads = 2, tie_word_embeddings = true }
data = { train = "random", seq_len = 8 }
pipeline = { stages = 2, chunks = 2, layers = "even", device = "cpu" }
parallel.replicas = 2
train = { steps = 4, batch_size = 6, threads = 1 }
optimizer = { name = "sgd", lr = 0.1, clip_norm = 0 }
)",
                         "tiny.toml", settings);
}

/// A Runtime makes its own transport, so the runs of the suite on other transports skip its tests.
inline bool on_another_transport() { return std::getenv("TRANSPORT") != nullptr; }

inline at::Tensor weights_of(Runtime& runtime) {
  std::vector<at::Tensor> all;
  for (const std::string& name : runtime.parameter_names()) {
    all.push_back(runtime.parameter(name).flatten());
  }
  return at::cat(all);
}

/// The text of the `Error` that `call` throws; empty if it throws none.
template <class Error, class Call>
std::string thrown(const Call& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

inline bool has(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

/// One temporary folder for all ranks.
class SharedFolder {
 public:
  SharedFolder() {
    own_.path().string().copy(path_.data(), path_.size() - 1);
    MPI_Bcast(path_.data(), static_cast<int>(path_.size()), MPI_CHAR, 0, MPI_COMM_WORLD);
  }
  SharedFolder(const SharedFolder&) = delete;
  SharedFolder& operator=(const SharedFolder&) = delete;
  ~SharedFolder() { MPI_Barrier(MPI_COMM_WORLD); }

  std::filesystem::path path() const { return path_.data(); }
  std::string setting() const { return "output.dir='" + path().string() + "'"; }

 private:
  Scratch own_;
  std::array<char, 1024> path_{};
};

}  // namespace actorpp::testing
