// The emulator's settings, its failures, and the line that --counts asks for.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "tests/emulator/emulator.hpp"

namespace emulator {
namespace {

struct Counts {
  std::mutex mutex;
  pid_t owner = 0;  // a forked child inherits the figures, and must not write them too
  std::map<std::string, int64_t> figures;
  std::map<std::string, int64_t> nccl;
};

// Never destroyed, since LibTorch's static destructors still call CUDA.
Counts& counts() {
  static Counts& one = *new Counts;
  return one;
}

template <class Change>
void change_counts(const Change& change) {
  static const pid_t user = getpid();
  const std::scoped_lock lock(counts().mutex);
  counts().owner = user;
  change(counts());
}

std::string member(const std::string& name, int64_t value) {
  return '"' + name + "\": " + std::to_string(value);
}

[[gnu::destructor]] void append_counts() {
  const char* path = std::getenv("EMULATED_COUNTS");
  if (path == nullptr || counts().owner != getpid()) return;
  const std::scoped_lock lock(counts().mutex);
  std::string line = "{";
  for (const char* name : {"launches", "graph_launches", "syncs", "peak_bytes", "reserved_bytes",
                           "pinned_bytes", "communicators"}) {
    line += member(name, counts().figures[name]) + ", ";
  }
  line += "\"nccl\": {";
  for (const auto& [name, calls] : counts().nccl) {
    line += (line.back() == '{' ? "" : ", ") + member(name, calls);
  }
  line += "}}\n";
  // One appending write, so that the ranks' lines do not mix.
  const int file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (file < 0 || write(file, line.data(), line.size()) != std::ssize(line)) {
    fail(std::string("cannot append to ") + path);
  }
  close(file);
}

}  // namespace

void fail(const std::string& text) {
  std::fprintf(stderr, "emulated GPU: %s\n", text.c_str());
  std::abort();
}

int64_t setting(const char* name, int64_t otherwise) {
  const std::string variable = std::string("EMULATED_") + name;
  const char* text = std::getenv(variable.c_str());
  if (text == nullptr) return otherwise;
  char* end = nullptr;
  const int64_t value = std::strtoll(text, &end, 10);
  if (end == text || *end != '\0') fail(variable + " is \"" + text + "\"; give a whole number");
  return value;
}

bool computes_values() {
  static const bool values = setting("VALUES", 1) != 0;
  return values;
}

void count(const std::string& name, int64_t more) {
  if (name == "launches" && capture_launches(more)) return;
  change_counts([&](Counts& all) { all.figures[name] += more; });
}

void count_nccl(const std::string& name) {
  change_counts([&](Counts& all) { ++all.nccl[name]; });
}

void count_peak(const std::string& name, int64_t value) {
  change_counts([&](Counts& all) { all.figures[name] = std::max(all.figures[name], value); });
}

}  // namespace emulator
