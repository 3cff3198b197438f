#pragma once

#include <cstdint>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "actorpp/commands.hpp"

// The commands that start ranks. Each returns the exit status, or throws for main to print.
namespace actorpp::cli {

inline constexpr int exit_failure = 1;
inline constexpr int exit_bad_input = 2;
inline constexpr int exit_interrupted = 75;

/// A line beside the command's output, so on standard error. One write keeps it whole under mpirun.
inline void say(const std::string& line) { std::cerr << "actorpp: " + line + "\n" << std::flush; }

inline void say_error(const std::string& text) { say("error: " + text); }

using commands::TopologyOptions;

struct EvalOptions {
  TopologyOptions topology;
  std::optional<std::string> predictions;
};

struct GenerateOptions {
  TopologyOptions topology;
  std::string prompt;
  bool chat = false;
  int64_t max_new_tokens = 64;
  std::optional<double> temperature;
  std::optional<double> top_p;
  uint64_t seed = 0;
};

struct LaunchOptions {
  TopologyOptions topology;
  bool allow_changes = false;
  bool overwrite = false;  // only `run` takes it
  bool spare = false;      // likewise
  int max_restarts = 3;
  std::optional<int> min_ranks;
  bool no_spare = false;
  std::vector<std::string> mpirun_arguments;
  std::vector<std::string> program;  // the words that start a rank
};

/// The whole program, which the words of `program` start again. It prints errors, and throws none.
int run_command_line(std::vector<std::string> program, std::vector<std::string> arguments);

int run_command(const LaunchOptions& options);
int launch_command(const LaunchOptions& options);
int eval_command(const EvalOptions& options, bool json);
int generate_command(const GenerateOptions& options, bool json);

}  // namespace actorpp::cli
