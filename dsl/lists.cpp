#include "dsl/lists.hpp"

#include "dsl/inline_table.hpp"

namespace actorpp::dsl {
namespace {

using DataSource = Topology::Data::Source;

struct DataEntry : DataSource {
  std::string path;
};

Form<std::string> any_text(std::string expected) {
  return {std::move(expected), shape::text(), &Given::text};
}

InlineTable<DataEntry> data_entry_keys(bool weighted) {
  InlineTable<DataEntry> table;
  table.add("path", &DataEntry::path, any_text("a file, a folder, a glob or a hub dataset"));
  if (weighted) {
    table.add<double>("weight", &DataEntry::weight,
                      number("a number from 1e-9 to 1e15", {.low = 1e-9, .high = 1e15}));
  }
  table.add<std::string>("split", &DataEntry::split, any_text(R"(a split, such as "train")"));
  table.add<std::string>("name", &DataEntry::name, any_text("a dataset's configuration"));
  table.add<std::string>("revision", &DataEntry::revision, any_text("a branch, tag or commit"));
  return table;
}

DataEntry read_data_entry(const Given& item, bool weighted) {
  if (!item.node().is_table()) return {{}, item.path()};
  DataEntry entry = data_entry_keys(weighted).read(item);
  if (entry.path.empty()) item.refuse(R"(an entry has no path; add path = "FILE")");
  if (entry.split.empty() && !(entry.name + entry.revision).empty()) {
    item.refuse(R"(name and revision are a dataset's, which needs a split; add split = "train")");
  }
  for (const auto& [name, given] : item.entries()) {
    if (name != "path") continue;
    entry.path = entry.split.empty() ? given.path().string() : given.folder_or_hub_name();
  }
  return entry;
}

void read_data_entries(const Given& given, bool weighted, std::vector<std::filesystem::path>& paths,
                       std::vector<DataSource>& sources) {
  for (const Given& item : given.items()) {
    const DataEntry entry = read_data_entry(item, weighted);
    if (!sources.empty() && (entry.weight > 0) != (sources.front().weight > 0)) {
      item.refuse("only some entries have a weight; give one to each, or to none");
    }
    paths.emplace_back(entry.path);
    sources.push_back(static_cast<const DataSource&>(entry));
  }
}

std::string data_entries_text(const std::vector<std::filesystem::path>& paths,
                              std::vector<DataSource> sources) {
  sources.resize(paths.size());
  std::vector<std::string> texts;
  for (size_t index = 0; index < paths.size(); ++index) {
    const bool plain = sources[index] == DataSource();
    texts.push_back(plain ? toml_text(paths[index])
                          : data_entry_keys(true).write({sources[index], paths[index]}));
  }
  return fmt::format("[{}]", fmt::join(texts, ", "));
}

std::string data_shape(bool weighted) {
  const std::string entry = shape::either({shape::text(), data_entry_keys(weighted).shape()});
  return shape::either({entry, shape::list(entry, weighted ? 1 : 0)});
}

InlineTable<Topology::ParameterGroup> group_keys() {
  using Group = Topology::ParameterGroup;
  const Form<double> decay = not_negative();
  InlineTable<Group> table;
  table.add("match", &Group::match, any_text(R"(a glob, such as "*embed_tokens*")"));
  table.add("lr_scale", &Group::lr_scale, not_negative());
  table.add("weight_decay", &Group::weight_decay,
            {decay.expected, decay.shape, decay.read,
             [](const std::optional<double>& value) { return toml_text(*value); }});
  table.add("frozen", &Group::frozen, flag());
  table.add("muon", &Group::muon, flag());
  return table;
}

}  // namespace

Key train_data_key() {
  return {"data",
          "train",
          R"(a file, a folder, a glob, a list of files, or "random")",
          data_shape(true),
          [](const Given& given, Topology& into) {
            Topology::Data& data = into.data;
            data.random = given.is_word("random");
            if (data.random) return;
            read_data_entries(given, true, data.train, data.train_sources);
            if (data.train.empty()) given.mismatch();
          },
          [](const Topology& from) -> std::optional<std::string> {
            if (from.data.random) return "\"random\"";
            if (from.data.train.empty()) return {};
            return data_entries_text(from.data.train, from.data.train_sources);
          }};
}

Key eval_data_key() {
  return {"data",
          "eval",
          "a file, a folder, a glob or a list of files",
          data_shape(false),
          [](const Given& given, Topology& into) {
            read_data_entries(given, false, into.data.eval, into.data.eval_sources);
          },
          [](const Topology& from) {
            return data_entries_text(from.data.eval, from.data.eval_sources);
          }};
}

Key parameter_groups_key() {
  return {"optimizer",
          "groups",
          "a list of tables, each under [[optimizer.groups]]",
          shape::list(group_keys().shape()),
          [](const Given& given, Topology& into) {
            if (!given.is_list()) given.mismatch();
            for (const Given& item : given.items()) {
              if (into.optimizer.groups.emplace_back(group_keys().read(item)).match.empty()) {
                item.refuse(R"(a group has no glob; add one, such as match = "*embed_tokens*")");
              }
            }
          },
          [](const Topology& from) {
            std::vector<std::string> texts;
            texts.reserve(from.optimizer.groups.size());
            for (const auto& group : from.optimizer.groups)
              texts.push_back(group_keys().write(group));
            return fmt::format("[{}]", fmt::join(texts, ", "));
          }};
}

}  // namespace actorpp::dsl
