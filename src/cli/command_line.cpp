#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <functional>
#include <iostream>
#include <limits>

#include "actorpp/error.hpp"
#include "actorpp/front_end.hpp"
#include "cli/commands.hpp"
#include "cli/completion.hpp"
#include "cli/session.hpp"

namespace actorpp::cli {
namespace {

constexpr int max_ranks = 1 << 20;

/// CLI11 would take 010 for octal, nan for a number in any range, an empty word for no option, and
/// -1 or 2^64 for the largest seed. Throws CLI::ValidationError.
template <class Number>
std::string decimal_option(const std::string& word) {
  constexpr bool whole = std::is_integral_v<Number>;
  if (whole && word.starts_with("0x")) return word;
  std::string plain = plain_decimal(word).value_or("");
  Number number{};
  const auto [end, error] = std::from_chars(plain.data(), plain.data() + plain.size(), number);
  if (error == std::errc() && end == plain.data() + plain.size()) return plain;
  throw CLI::ValidationError(
      error == std::errc::result_out_of_range
          ? fmt::format("{} is out of range", excerpt(word))
          : fmt::format("expected a {}number{}, got {:?}", whole ? "whole " : "",
                        std::is_unsigned_v<Number> ? ", 0 or above" : "", excerpt(word)));
}

std::string version_text() {
  const Versions built = versions();
  return fmt::format("actorpp {}\nLibTorch {}\nCAF {}\nMPI {}\nNCCL {}", built.actorpp,
                     built.libtorch, built.caf, built.mpi,
                     built.nccl.empty() ? "none: this build runs only on the CPU" : built.nccl);
}

/// Every command's options, and the command that was chosen.
class CommandLine {
 public:
  explicit CommandLine(std::vector<std::string> program) {
    launch_.program = std::move(program);
    app_.set_version_flag("--version", version_text);
    app_.require_subcommand(0, 1);
    add_training_commands();
    add_planning_commands();
    add_model_commands();
    add_editing_commands();
    read_numbers_as_decimal();
  }

  int run(std::vector<std::string> arguments) {
    split_mpirun_arguments(arguments);
    std::ranges::reverse(arguments);  // as CLI11 takes them
    try {
      app_.parse(arguments);
    } catch (const CLI::Success& asked) {
      return app_.exit(asked);
    } catch (const CLI::ExtrasError&) {
      return refuse(unexpected(app_.remaining(/*recurse=*/true).front()));
    } catch (const CLI::ParseError& error) {
      return refuse(error.what());
    }
    if (!chosen_) return refuse_command_line("name a command\n" + app_.help());
    if (const int ranks = launched_ranks().value_or(1); ranks > 1 && !runs_on_ranks()) {
      const bool takes_ranks = command()->get_option_no_throw("-n") != nullptr;
      return refuse(fmt::format("{} runs as one process; leave out mpirun{}", command()->get_name(),
                                takes_ranks ? fmt::format(", and give -n {}", ranks) : ""));
    }
    chosen_();
    return status_;
  }

 private:
  /// Null until one has been named.
  const CLI::App* command() const {
    const auto given = app_.get_subcommands();
    return given.empty() ? nullptr : given.front();
  }

  bool runs_on_ranks() const {
    return app_.got_subcommand("run") || app_.got_subcommand("eval") ||
           app_.got_subcommand("generate");
  }

  int refuse(const std::string& problem) const {
    return refuse_command_line(
        fmt::format("{}; see `actorpp {}--help`", problem,
                    command() != nullptr ? command()->get_name() + " " : ""));
  }

  std::string unexpected(const std::string& word) const {
    if (runs_on_ranks() && (word.starts_with("-n") || word.starts_with("--ranks"))) {
      return fmt::format("{0} takes its ranks from mpirun: write mpirun -n RANKS actorpp {0}",
                         command()->get_name());
    }
    std::vector<std::string> known;
    if (command() == nullptr) {
      for (const CLI::App* each : app_.get_subcommands({})) known.push_back(each->get_name());
    } else {
      for (const CLI::Option* option : command()->get_options()) {
        if (option->nonpositional()) known.push_back(option->get_name());
      }
    }
    const auto nearest = nearest_name(word.substr(0, word.find('=')), known);
    return fmt::format(
        "\"{}\" is {}{}", excerpt(word), command() == nullptr ? "no command" : "not expected here",
        nearest && *nearest != word ? fmt::format(" (did you mean {}?)", *nearest) : "");
  }

  CLI::App* add(const char* name, const char* purpose, std::function<void()> command) {
    return app_.add_subcommand(name, purpose)->callback([this, command = std::move(command)] {
      chosen_ = command;
    });
  }

  static void add_overrides(CLI::App* command, TopologyOptions& options) {
    command->add_option("--set", options.overrides, "Override a key; repeatable")
        ->type_name("TABLE.KEY=VALUE")
        ->allow_extra_args(false);
  }
  static CLI::Option* add_topology(CLI::App* command, TopologyOptions& options) {
    add_overrides(command, options);
    return command->add_option("topology", options.file, "The topology file")->type_name("FILE");
  }
  static CLI::Option* add_ranks(CLI::App* command, TopologyOptions& options) {
    return command->add_option("-n,--ranks", options.ranks, "MPI ranks")
        ->check(CLI::Range(1, max_ranks))
        ->capture_default_str();
  }
  static void add_cluster(CLI::App* command, TopologyOptions& options) {
    add_ranks(command, options);
    command->add_option("--hardware", options.hardware,
                        fmt::format("{} or a file; it implies CUDA", fmt::join(gpu_names, ", ")));
    command->add_option("--memory", options.memory, "Each device's memory, such as 80GB");
  }
  static void add_config_only(CLI::App* command, bool& config_only) {
    command->add_flag("--config-only", config_only, "Open neither the data nor the weights");
  }
  void add_json(CLI::App* command) {
    command->add_flag("--json", output_.json, "Print one JSON object");
  }

  void add_training_commands() {
    CLI::App* run = add("run", "Train, or resume; start it with mpirun for several ranks",
                        [this] { status_ = run_command(launch_); });
    CLI::App* launch = add("launch", "Train under mpirun, and start again after a failure",
                           [this] { status_ = launch_command(launch_); });
    for (CLI::App* command : {run, launch}) {
      add_topology(command, launch_.topology)->required();
      command->add_flag("--allow-changes", launch_.allow_changes,
                        "Resume although the data, optimizer, seed or batch size changed");
    }
    run->add_flag("--overwrite", launch_.overwrite,
                  "Start again, and remove what the folder's run wrote");
    add_ranks(launch, launch_.topology);
    launch->add_option("--max-restarts", launch_.max_restarts, "Give up after this many")
        ->check(CLI::Range(0, std::numeric_limits<int>::max()))
        ->capture_default_str();
    launch
        ->add_option("--min-ranks", launch_.min_ranks,
                     "When hosts are gone, go on with as few ranks as this")
        ->check(CLI::Range(1, max_ranks));
    launch->add_flag("--no-spare", launch_.no_spare, "Keep no spare ranks ready for a restart");
    run->add_flag("--spare", launch_.spare,
                  "For launch: start only once a line comes on standard input");
    launch->footer("Arguments after -- go to mpirun.");

    add("report", "Write a run's report.html again",
        [this] { std::cout << commands::write_report(run_dir_).string() << '\n'; })
        ->add_option("run_dir", run_dir_, "The run's folder")
        ->required();
  }

  void add_planning_commands() {
    CLI::App* check = add("check", "Validate a topology and its data, and say whether it fits",
                          [this] { commands::check(check_, output_); });
    add_topology(check, check_.topology)->required();
    add_cluster(check, check_.topology);
    add_json(check);
    add_config_only(check, check_.config_only);

    CLI::App* data = add("data", "Show samples with their scored tokens, and the records' lengths",
                         [this] { commands::show_data(data_, output_); });
    add_topology(data, data_.topology)->required();
    add_json(data);
    data->add_option("--samples", data_.samples, "How many to print")
        ->check(CLI::Range(0, 1 << 20))
        ->capture_default_str();
    data->add_flag("--eval", data_.eval, "Show the evaluation's data");

    CLI::App* simulate = add("simulate", "Predict a step from a topology or from bare costs",
                             [this] { commands::simulate(simulate_, output_); });
    add_topology(simulate, simulate_.topology);
    add_cluster(simulate, simulate_.topology);
    add_json(simulate);
    simulate->add_option("--trace", simulate_.trace, "Write a trace that Perfetto opens");
    simulate->add_option("--schedule", simulate_.schedule, "Without a topology: a name or a .csv");
    simulate->add_option("--stages", simulate_.stages, "Without a topology: the stages");
    simulate->add_option("--chunks", simulate_.chunks, "Without a topology: the microbatches");
    simulate->add_option("--virtual-stages", simulate_.virtual_stages, "Pieces on each stage");
    simulate->add_option("--costs", simulate_.costs, "F,B,W,C; 1,1,1,0 unless given");
    simulate->add_option("--max-in-flight", simulate_.max_in_flight, "Microbatches on a stage");
    simulate->add_flag("--no-barrier", simulate_.no_barrier,
                       "Let steps overlap, and give a steady run's period");

    CLI::App* plan = add("plan", "Search layouts and schedules for the fastest that fits",
                         [this] { commands::plan(plan_, output_); });
    add_topology(plan, plan_.topology)->required();
    add_cluster(plan, plan_.topology);
    add_json(plan);
    plan->add_option("-o,--output", plan_.output, "Write the best topology here");
  }

  void add_model_commands() {
    CLI::App* eval = add("eval", "Loss, perplexity and token accuracy on data.eval",
                         [this] { status_ = eval_command(eval_, output_.json); });
    const char* or_folder = "The topology file, or a run's, a checkpoint's or a model's folder";
    add_topology(eval, eval_.topology)->required()->description(or_folder);
    add_json(eval);
    eval->add_option("--predictions", eval_.predictions,
                     "Write each sample's loss, labels and predictions there, as JSON lines")
        ->type_name("FILE");

    CLI::App* generate = add("generate", "Generate text through the pipeline",
                             [this] { status_ = generate_command(generate_, output_.json); });
    add_topology(generate, generate_.topology)->required()->description(or_folder);
    add_json(generate);
    generate->add_option("--prompt", generate_.prompt, "The text to go on from")->required();
    generate->add_flag("--chat", generate_.chat, "Put the prompt through the chat template");
    generate->add_option("--max-new-tokens", generate_.max_new_tokens, "At most this many")
        ->check(CLI::Range(1, 1 << 24))
        ->capture_default_str();
    generate
        ->add_option("--temperature", generate_.temperature, "0 is greedy; 1 with --top-p alone")
        ->check(CLI::Range(0.0, 1000.0));
    generate
        ->add_option("--top-p", generate_.top_p, "Sample from the likeliest tokens with this mass")
        ->check(CLI::Range(0.0, 1.0));
    generate->add_option("--seed", generate_.seed, "For sampling");

    CLI::App* command = add("export", "Write a checkpoint or a run as a Hugging Face folder",
                            [this] { commands::export_weights(export_, output_); });
    command->add_option("checkpoint", export_.checkpoint, "A checkpoint, or a run's folder")
        ->required();
    command->add_option("out", export_.out, "The folder to make")->required();
    command->add_flag("--merge-lora", export_.merge_lora, "Fold the adapters into the weights");
    command->add_option("--dtype", export_.dtype,
                        "float32, bfloat16, float16 or source; else the run's output.dtype");
    command->add_option("--base", export_.base, "Where an adapter's model.source has moved");
  }

  void add_editing_commands() {
    CLI::App* init = add("init", "Write a commented topology for a model and a number of ranks",
                         [this] { commands::init(init_, output_); });
    init->add_option("model,--model", init_.model, "A Hugging Face folder or hub name")->required();
    add_cluster(init, init_.topology);
    add_overrides(init, init_.topology);
    add_config_only(init, init_.config_only);
    init->add_option("--data", init_.data, "A file to train on; else random tokens");
    init->add_option("-o,--output", init_.topology.file, "The file to write")
        ->capture_default_str();
    init->add_flag("--force", init_.force, "Replace that file if it exists");

    add("schema", "Print the topology's JSON schema, for editors",
        [] { std::cout << topology_schema(); });
    add("completion", "Print the script that completes these commands in a shell",
        [this] { std::cout << completion_script(shell_, app_); })
        ->add_option("shell", shell_, "The shell")
        ->check(CLI::IsMember({"bash", "zsh", "fish"}))
        ->required();
  }

  void read_numbers_as_decimal() {
    for (CLI::App* each : app_.get_subcommands({})) {
      for (CLI::Option* option : each->get_options()) {
        const std::string type = option->get_type_name();
        if (type.starts_with("INT")) option->transform(decimal_option<int64_t>);
        if (type.starts_with("UINT")) option->transform(decimal_option<uint64_t>);
        if (type.starts_with("FLOAT")) option->transform(decimal_option<double>);
      }
    }
  }

  /// Takes `-- ARGUMENTS` off the end of a launch.
  void split_mpirun_arguments(std::vector<std::string>& arguments) {
    const auto dashes = std::ranges::find(arguments, "--");
    if (dashes == arguments.end() || arguments.front() != "launch") return;
    launch_.mpirun_arguments.assign(dashes + 1, arguments.end());
    arguments.erase(dashes, arguments.end());
  }

  CLI::App app_{"Trains models too big for one device.", "actorpp"};
  std::function<void()> chosen_;
  int status_ = 0;
  commands::Output output_{.stream = std::cout, .on_warning = say};
  TopologyOptions topology_;
  LaunchOptions launch_;
  commands::CheckOptions check_;
  commands::DataOptions data_;
  commands::SimulateOptions simulate_;
  commands::PlanOptions plan_;
  EvalOptions eval_;
  GenerateOptions generate_;
  commands::InitOptions init_;
  std::string shell_;
  commands::ExportOptions export_;
  std::filesystem::path run_dir_;
};

}  // namespace

int run_command_line(std::vector<std::string> program, std::vector<std::string> arguments) {
  try {
    use_pooled_allocator();
    const int status = CommandLine(std::move(program)).run(std::move(arguments));
    if (status == 0 && !std::cout.flush()) throw RunError("cannot write to standard output");
    return status;
  } catch (const InputError& error) {
    say_error(error.what());
    return exit_bad_input;
  } catch (const std::exception& error) {
    say_error(error_text(error));
    return exit_failure;
  }
}

}  // namespace actorpp::cli
