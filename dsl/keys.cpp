#include "dsl/keys.hpp"

#include <algorithm>
#include <limits>

#include "dsl/device_map.hpp"
#include "dsl/forms.hpp"
#include "dsl/lists.hpp"
#include "dsl/nearest.hpp"
#include "dsl/parallel.hpp"
#include "dsl/size.hpp"

namespace actorpp::dsl {
namespace {

using Text = std::optional<std::string>;

constexpr int64_t max_steps = 1'000'000'000'000;
constexpr int64_t max_size = 1 << 24;
constexpr int64_t endless = std::numeric_limits<int64_t>::max();

Text text_if(bool set, const std::string& text) { return set ? Text(text) : std::nullopt; }

/// Adds the keys of one table, which fill one part of a Topology.
template <class Part>
struct Table {
  std::vector<Key>& keys;
  std::string table;
  Part Topology::* part;

  template <class T>
  void add(const std::string& name, T Part::* field, const Form<T>& form) const {
    add(
        name, form.expected, form.shape,
        [field, form](const Given& given, Part& into) { into.*field = form.read(given); },
        [field, form](const Part& from) { return form.write(from.*field); });
  }

  /// A key of text, which is not written while it has its default.
  template <class T>
  void add_text(const std::string& name, T Part::* field, const std::string& expected,
                T (Given::*read)() const) const {
    add(
        name, expected, shape::text(),
        [=](const Given& given, Part& into) { into.*field = (given.*read)(); },
        [=](const Part& from) {
          return text_if(from.*field != Part().*field, toml_text(from.*field));
        });
  }

  /// A key that is not written while it is unset.
  template <class T>
  void add_optional(const std::string& name, std::optional<T> Part::* field,
                    const Form<T>& form) const {
    add(
        name, form.expected, form.shape,
        [=](const Given& given, Part& into) { into.*field = form.read(given); },
        [=](const Part& from) { return from.*field ? Text(form.write(*(from.*field))) : Text(); });
  }

  void add(const std::string& name, const std::string& expected, const std::string& shape,
           const std::function<void(const Given&, Part&)>& read,
           const std::function<Text(const Part&)>& write) const {
    keys.push_back(
        {table, name, expected, shape,
         [read, part = part](const Given& given, Topology& into) { read(given, into.*part); },
         [write, part = part](const Topology& from) { return write(from.*part); }});
  }
};

std::vector<Given> pair_of(const Given& given) {
  std::vector<Given> items = given.items();
  if (items.size() != 2) given.mismatch();
  return items;
}

/// A value of `form`, or a list with a count of blocks for each piece.
template <class T>
Form<std::variant<T, std::vector<int>>> or_per_piece(const Form<T>& form, const char* expected) {
  using Value = std::variant<T, std::vector<int>>;
  return {expected, shape::either({form.shape, shape::list(shape::whole(0, max_blocks), 1)}),
          [=](const Given& given) -> Value {
            if (!given.is_list()) return form.read(given);
            std::vector<int> counts;
            for (const Given& item : given.items()) counts.push_back(item.whole(0, max_blocks));
            if (counts.empty()) given.mismatch();
            return counts;
          },
          [=](const Value& value) {
            const auto* counts = std::get_if<std::vector<int>>(&value);
            return counts ? toml_list(*counts) : form.write(std::get<T>(value));
          }};
}

void add_model_keys(std::vector<Key>& keys) {
  using Model = Topology::Model;
  const Table<Model> model{keys, "model", &Topology::model};
  model.add_text("source", &Model::source, "a Hugging Face folder or hub name",
                 &Given::folder_or_hub_name);
  model.add_text("revision", &Model::revision, "a branch, a tag or a commit on the hub",
                 &Given::text);
  model.add("init", &Model::random_init, choice<bool>({"pretrained", "random"}));
  model.add("quantize", &Model::quantize, choice<Topology::Quantize>({"none", "nf4"}));
  model.add("backend", &Model::backend,
            choice<Topology::Backend>({"auto", "native", "transformers"}));

  using Lora = Topology::Lora;
  const Table<Model> lora{keys, "model.lora", &Topology::model};
  const auto add = [&]<class T>(const std::string& name, T Lora::* field, const Form<T>& form) {
    lora.add(
        name, form.expected, form.shape,
        [=](const Given& given, Model& into) { into.lora.value().*field = form.read(given); },
        [=](const Model& from) {
          return from.lora ? Text(form.write(*from.lora.*field)) : Text();
        });
  };
  add("rank", &Lora::rank, whole<int>(1, 65536));
  add("alpha", &Lora::alpha, positive());
  add("dropout", &Lora::dropout, fraction());
  add("targets", &Lora::targets, list_of(R"(a list of names, such as ["q_proj"])", &Given::text));
  add("rslora", &Lora::rslora, flag());
  add("dora", &Lora::dora, flag());
  add("modules_to_save", &Lora::modules_to_save,
      list_of(R"(a list of names, such as ["lm_head"])", &Given::text));
  lora.add(
      "source", "the folder of a PEFT adapter", shape::text(),
      [](const Given& given, Model& into) { into.lora.value().source = given.path(); },
      [](const Model& from) {
        return from.lora && !from.lora->source.empty() ? toml_text(from.lora->source) : Text();
      });
}

void add_data_keys(std::vector<Key>& keys) {
  using Data = Topology::Data;
  const Table<Data> data{keys, "data", &Topology::data};
  keys.push_back(train_data_key());
  keys.push_back(eval_data_key());
  data.add("eval_fraction", &Data::eval_fraction, fraction());
  data.add("seq_len", &Data::seq_len, whole<int64_t>(1, max_size));
  data.add("overlong", &Data::overlong, choice<Data::Overlong>({"cut", "drop"}));
  data.add("pack", &Data::pack, flag());
  data.add("shuffle", &Data::shuffle, flag());
  data.add("tokenizer", &Data::tokenizer,
           {R"("auto", "bytes", a folder or a hub name)", shape::text(), [](const Given& given) {
              const bool word = given.is_word("auto") || given.is_word("bytes");
              return word ? lower_case(given.text()) : given.folder_or_hub_name();
            }});
  data.add_text("chat_template", &Data::chat_template, "a Jinja file", &Given::path);
  data.add("apply_chat_template", &Data::apply_chat_template, or_auto(flag()));
  const auto names = list_of(R"(a list of fields, such as ["weight"])", &Given::text);
  data.add(
      "ignore_fields", names.expected, names.shape,
      [=](const Given& given, Data& into) {
        for (const std::string& name : names.read(given)) into.fields[name] = "";
      },
      [=](const Data& from) {
        std::vector<std::string> ignored;
        for (const auto& [name, in_file] : from.fields) {
          if (in_file.empty()) ignored.push_back(name);
        }
        return text_if(!ignored.empty(), names.write(ignored));
      });

  const Table<Data> fields{keys, "data.fields", &Topology::data};
  for (const char* name : {"text", "prompt", "completion", "messages", "input_ids", "labels",
                           "chosen", "rejected", "instruction", "input", "output", "system"}) {
    fields.add(
        name, "the name of a field in the data", shape::text(),
        [=](const Given& given, Data& into) { into.fields[name] = given.text(); },
        [=](const Data& from) {
          const auto found = from.fields.find(name);
          return found == from.fields.end() || found->second.empty() ? Text()
                                                                     : toml_text(found->second);
        });
  }
}

void add_layout_keys(std::vector<Key>& keys) {
  using Pipeline = Topology::Pipeline;
  const Table<Pipeline> pipeline{keys, "pipeline", &Topology::pipeline};
  pipeline.add("stages", &Pipeline::stages, whole<int>(1, max_stages));
  pipeline.add("chunks", &Pipeline::chunks, or_auto(whole<int>(1, max_chunks)));
  pipeline.add_optional("microbatch_size", &Pipeline::microbatch_size, whole<int64_t>(1, max_size));
  pipeline.add("barrier", &Pipeline::barrier, flag());
  pipeline.add("schedule", &Pipeline::schedule,
               {R"(a schedule's name, such as "1f1b", or a .csv file)", shape::text(),
                [](const Given& given) {
                  const std::string name = lower_case(given.text());
                  return name.ends_with(".csv") ? given.path().string() : name;
                }});
  pipeline.add("virtual_stages", &Pipeline::virtual_stages, or_auto(whole<int>(1, max_stages)));
  pipeline.add(
      "layers", &Pipeline::layers,
      or_per_piece(choice<Topology::Split>({"auto", "even"}),
                   R"("auto", "even", or a list of the blocks in each piece, such as [3, 3, 2])"));
  pipeline.add(
      "recompute", &Pipeline::recompute,
      or_per_piece(flag(), "true, false, or a list of the recomputed blocks in each piece"));
  pipeline.add(
      "device", &Pipeline::device,
      {R"("auto", "cpu" or "cuda")", shape::words({"auto", "cpu", "cuda"}), [](const Given& given) {
         given.choice({"auto", "cpu", "cuda"});
         return lower_case(given.text());
       }});
  pipeline.add(
      "hardware", &Pipeline::hardware,
      {fmt::format(R"("auto", "{}", or a file)", fmt::join(gpu_names, R"(", ")")), shape::text(),
       [](const Given& given) -> std::string {
         if (given.is_word("auto")) return "";
         const std::string name = lower_case(given.text());
         return std::ranges::count(gpu_names, name) > 0 ? name : given.path().string();
       },
       [](const std::string& name) { return toml_text(name.empty() ? "auto" : name); }});
  // It comes last, to be checked against the keys above.
  keys.push_back({"pipeline", "device_map",
                  R"("auto", a device for each worker as in ["cuda:0", "cuda:1"], or devices )"
                  R"(with their blocks as in "0:0-3,1:3-12")",
                  shape::either({shape::text(), shape::list(shape::text(), 1)}), read_device_map,
                  device_map_text});
}

Topology::Offload read_offload(const Given& given) {
  if (!given.node().is_table()) {
    const size_t word = given.choice({"none", "optimizer", "all"});
    return {word >= 1 ? 1.0 : 0.0, word == 2 ? 1.0 : 0.0};
  }
  Topology::Offload offload;
  for (const auto& [name, value] : given.entries()) {
    if (name != "optimizer" && name != "parameters") {
      value.refuse(fmt::format(R"(it has no key {}; its keys are "optimizer" and "parameters")",
                               toml_text(excerpt(name))));
    }
    (name == "optimizer" ? offload.optimizer : offload.parameters) = value.number({.high = 1});
  }
  return offload;
}

std::string offload_text(const Topology::Offload& offload) {
  const auto [optimizer, parameters] = offload;
  if (optimizer == 0 && parameters == 0) return R"("none")";
  if (optimizer == 1 && parameters == 0) return R"("optimizer")";
  if (optimizer == 1 && parameters == 1) return R"("all")";
  return fmt::format("{{ optimizer = {}, parameters = {} }}", toml_text(optimizer),
                     toml_text(parameters));
}

Form<Topology::SequenceMode> sequence_modes() {
  using Mode = Topology::SequenceMode;
  const auto one = choice<Mode>({"none", "split_gather", "ring", "all_to_all", "ring_attn"});
  return {one.expected + R"(, or a list of two as in ["split_gather", "ring_attn"])",
          shape::either({one.shape, shape::list(one.shape, 1, 2)}),
          [=](const Given& given) {
            const std::vector<Given> items = given.items();
            if (items.empty() || items.size() > 2) given.mismatch();
            Mode tensor = Mode::None;
            Mode context = Mode::None;
            for (const Given& item : items) {
              const Mode mode = one.read(item);
              if (mode == Mode::None) continue;
              if (std::exchange(tensor_mode(mode) == mode ? tensor : context, mode) == Mode::None)
                continue;
              given.refuse(R"(a list takes one mode for the tensor workers, "split_gather" or )"
                           R"("ring", and one for the sequence workers, "all_to_all" or )"
                           R"("ring_attn")");
            }
            return both_modes(tensor, context);
          },
          [](Mode mode) {
            const std::vector<std::string> names = mode_names(mode);
            return names.size() == 1 ? toml_text(names.front()) : toml_list(names);
          }};
}

Form<int64_t> size_in_bytes() {
  return {R"(a size with its unit, such as "80GB")",
          R"({"type": "string", "pattern": "^[0-9.][0-9.eE+]* *([kKmMgGtT]([iI]?[bB])?|[bB]) *$"})",
          [](const Given& given) {
            const std::optional<int64_t> bytes = parse_bytes(given.text());
            if (!bytes) given.mismatch();
            return *bytes;
          },
          [](int64_t bytes) { return toml_text(exact_bytes_text(bytes)); }};
}

void add_parallel_keys(std::vector<Key>& keys) {
  using Parallel = Topology::Parallel;
  const Table<Parallel> parallel{keys, "parallel", &Topology::parallel};
  parallel.add("replicas", &Parallel::replicas, or_auto(whole<int>(1, 65536)));
  parallel.add("transport", &Parallel::transport,
               choice<Topology::Transport>({"auto", "mpi", "nccl"}));
  parallel.add("collectives", &Parallel::collectives,
               choice<Topology::Collectives>({"auto", "ordered", "native"}));
  parallel.add("tensor", &Parallel::tensor, whole<int>(1, 1024));
  parallel.add("sequence", &Parallel::sequence, whole<int>(1, 1024));
  parallel.add("sequence_mode", &Parallel::sequence_mode, sequence_modes());
  parallel.add("expert", &Parallel::expert, whole<int>(1, 65536));
  parallel.add("zero", &Parallel::zero, whole<int>(0, 3));
  const std::string portion = shape::number({.high = 1});
  parallel.add("zero_group", &Parallel::zero_group, or_auto(whole<int>(1, 65536)));
  parallel.add("zero_parameters", &Parallel::zero_parameters,
               number("a number from 0 to 1", {.high = 1}));
  parallel.add("prefetch", &Parallel::prefetch, or_auto(whole<int>(0, max_blocks)));
  parallel.add(
      "offload",
      R"("auto", "none", "optimizer", "all", or fractions from 0 to 1 as in )"
      "{ optimizer = 0.5, parameters = 0.0 }",
      shape::either({shape::words({"none", "optimizer", "all", "auto"}),
                     shape::table({{"optimizer", portion}, {"parameters", portion}})}),
      [](const Given& given, Parallel& into) {
        into.auto_offload = given.is_word("auto");
        if (!into.auto_offload) into.offload = read_offload(given);
      },
      [](const Parallel& from) {
        return from.auto_offload ? R"("auto")" : offload_text(from.offload);
      });
  parallel.add_optional("memory_limit", &Parallel::memory_limit, size_in_bytes());
}

void add_moe_keys(std::vector<Key>& keys) {
  using Moe = Topology::Moe;
  const Table<Moe> moe{keys, "moe", &Topology::moe};
  moe.add("balance", &Moe::balance, choice<Moe::Balance>({"none", "sample", "bias"}));
  moe.add_optional("coefficient", &Moe::coefficient,
                   number("a number from 0 to 1000, such as 0.001", {.high = 1000}));
}

void add_train_keys(std::vector<Key>& keys) {
  using Train = Topology::Train;
  const Table<Train> train{keys, "train", &Topology::train};
  const auto steps = whole<int64_t>(1, max_steps);
  train.add(
      "steps", steps.expected, steps.shape,
      [=](const Given& given, Train& into) { into.steps = steps.read(given); },
      [](const Train& from) { return text_if(!from.epochs, toml_text(from.steps)); });
  train.add_optional(
      "epochs", &Train::epochs,
      number("a number above 0, at most 1000000", {.high = 1e6, .without_low = true}));
  train.add("batch_size", &Train::batch_size, whole<int64_t>(1, max_size));
  train.add("seed", &Train::seed, whole<uint64_t>(0, endless));
  train.add("precision", &Train::precision,
            choice<Topology::Precision>({"fp32", "bf16", "fp8", "fp16"}));
  train.add("loss_scale", &Train::loss_scale,
            number("a number from 1 to 2^64, such as 65536", {.low = 1, .high = 0x1p64}));
  train.add("eval_every", &Train::eval_every, whole<int64_t>(0, max_steps));
  train.add("patience", &Train::patience, whole<int64_t>(0, max_steps));
  train.add("threads", &Train::threads, or_auto(whole<int>(1, 1024)));
  train.add("objective", &Train::objective, choice<Topology::Objective>({"sft", "dpo"}));

  const Table<Topology::Dpo> dpo{keys, "dpo", &Topology::dpo};
  dpo.add("beta", &Topology::Dpo::beta, positive());
}

void add_fp8_keys(std::vector<Key>& keys) {
  using Fp8 = Topology::Fp8;
  const Table<Fp8> fp8{keys, "fp8", &Topology::fp8};
  fp8.add("recipe", &Fp8::recipe, choice<Fp8::Recipe>({"delayed", "current", "blockwise"}));
  fp8.add("format", &Fp8::format, choice<Fp8::Format>({"hybrid", "e4m3"}));
  fp8.add("amax_history", &Fp8::amax_history, whole<int64_t>(1, 65536));
  fp8.add(
      "communication", R"(true, false or "all")",
      shape::either({shape::flag(), shape::words({"all"})}),
      [](const Given& given, Fp8& into) {
        into.collectives = given.is_word("all");
        into.communication = into.collectives || given.flag();
      },
      [](const Fp8& from) {
        return from.collectives ? R"("all")" : toml_text(from.communication);
      });
}

void add_optimizer_keys(std::vector<Key>& keys) {
  using Optimizer = Topology::Optimizer;
  const Table<Optimizer> optimizer{keys, "optimizer", &Topology::optimizer};
  optimizer.add("name", &Optimizer::algorithm,
                choice<Topology::Algorithm>({"adamw", "sgd", "muon"}));
  optimizer.add("lr", &Optimizer::lr, not_negative());
  optimizer.add(
      "betas", &Optimizer::betas,
      {"two numbers from 0 to below 1, such as [0.9, 0.999]", shape::list(fraction().shape, 2, 2),
       [](const Given& given) {
         const std::vector<Given> betas = pair_of(given);
         return std::array{fraction().read(betas[0]), fraction().read(betas[1])};
       },
       toml_list<std::array<double, 2>>});
  optimizer.add("eps", &Optimizer::eps, positive());
  keys.push_back(
      {"optimizer", "momentum", fraction().expected, fraction().shape,
       [](const Given& given, Topology& into) { into.optimizer.momentum = fraction().read(given); },
       [](const Topology& from) {
         const Optimizer& own = from.optimizer;
         const bool is_default = own.algorithm == Topology::Algorithm::Muon && own.momentum == 0 &&
                                 !from.origins.contains("optimizer.momentum");
         return text_if(!is_default, toml_text(own.momentum));
       }});
  optimizer.add("adjust_lr", &Optimizer::adjust_lr,
                choice<Topology::AdjustLr>({"original", "match_rms_adamw"}));
  optimizer.add("weight_decay", &Optimizer::weight_decay, not_negative());
  optimizer.add("decay_vectors", &Optimizer::decay_vectors, flag());
  optimizer.add("clip_norm", &Optimizer::clip_norm, not_negative());
  optimizer.add("schedule", &Optimizer::schedule,
                choice<Topology::RateSchedule>({"constant", "linear", "cosine", "step", "wsd"}));
  const auto warmup = whole<int64_t>(0, max_steps);
  optimizer.add(
      "warmup_steps", warmup.expected, warmup.shape,
      [=](const Given& given, Optimizer& into) { into.warmup_steps = warmup.read(given); },
      [](const Optimizer& from) {
        return text_if(!from.warmup_ratio || from.warmup_steps > 0, toml_text(from.warmup_steps));
      });
  optimizer.add_optional("warmup_ratio", &Optimizer::warmup_ratio, fraction());
  optimizer.add("min_lr", &Optimizer::min_lr, not_negative());
  optimizer.add_optional("decay_steps", &Optimizer::decay_steps, whole<int64_t>(1, max_steps));
  optimizer.add("step_size", &Optimizer::step_size, whole<int64_t>(0, max_steps));
  optimizer.add("gamma", &Optimizer::gamma, not_negative());
  keys.push_back(parameter_groups_key());
}

void add_operation_keys(std::vector<Key>& keys) {
  using Checkpoint = Topology::Checkpoint;
  const Table<Checkpoint> checkpoint{keys, "checkpoint", &Topology::checkpoint};
  checkpoint.add("every", &Checkpoint::every, whole<int64_t>(0, max_steps));
  checkpoint.add("keep", &Checkpoint::keep, whole<int>(1, 1'000'000));
  checkpoint.add("keep_best", &Checkpoint::keep_best, flag());
  checkpoint.add("snapshot_every", &Checkpoint::snapshot_every, whole<int64_t>(0, max_steps));

  using Supervisor = Topology::Supervisor;
  const Table<Supervisor> supervisor{keys, "supervisor", &Topology::supervisor};
  supervisor.add("rebalance", &Supervisor::rebalance, or_auto(flag()));
  const Form<double> seconds =
      number("seconds, above 0 and at most 1000000", {.high = 1e6, .without_low = true});
  supervisor.add("timeout", &Supervisor::timeout_seconds, seconds);
  supervisor.add("stall_timeout", &Supervisor::stall_timeout_seconds, or_auto(seconds));

  using Output = Topology::Output;
  const Table<Output> output{keys, "output", &Topology::output};
  output.add_text("dir", &Output::dir, "a folder", &Given::path);
  output.add("export", &Output::export_model, flag());
  output.add("dtype", &Output::dtype,
             choice<Topology::Dtype>({"float32", "bfloat16", "float16", "source"}));
  static constexpr std::array<int64_t, 2> every_step = {1, endless};
  output.add(
      "trace", "true, false, or [first_step, last_step] with 1 <= first_step <= last_step",
      shape::either({shape::flag(), shape::list(shape::whole(1, endless), 2, 2)}),
      [](const Given& given, Output& into) {
        if (given.is_list()) {
          const std::vector<Given> steps = pair_of(given);
          const int64_t first = steps[0].whole(1, endless);
          into.trace = {first, steps[1].whole(first, endless)};
        } else if (given.flag()) {
          into.trace = every_step;
        }
      },
      [](const Output& from) {
        const bool some = from.trace && from.trace != every_step;
        return some ? toml_list(*from.trace) : toml_text(from.trace.has_value());
      });
  output.add("profile", &Output::profile, flag());
  output.add("ignore_steps", &Output::ignore_steps, whole<int64_t>(0, max_steps));
  output.add("tensorboard", &Output::tensorboard, flag());
}

}  // namespace

const std::vector<Key>& keys() {
  static const std::vector<Key> all = [] {
    std::vector<Key> keys;
    add_model_keys(keys);
    add_data_keys(keys);
    add_layout_keys(keys);
    add_parallel_keys(keys);
    add_moe_keys(keys);
    add_train_keys(keys);
    add_fp8_keys(keys);
    add_optimizer_keys(keys);
    add_operation_keys(keys);
    return keys;
  }();
  return all;
}

std::vector<std::string> tables() {
  std::vector<std::string> names = {"model", config_table};
  for (const Key& key : keys()) {
    if (std::ranges::find(names, key.table) == names.end()) names.push_back(key.table);
  }
  return names;
}

}  // namespace actorpp::dsl
