#pragma once

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "actorpp/front_end.hpp"
#include "dsl/forms.hpp"

namespace actorpp::dsl {

/// The keys of a table that is an item of a list, and fills a T.
template <class T>
class InlineTable {
 public:
  /// A key that is written only where it differs from its default.
  template <class Value>
  void add(const std::string& name, Value T::* field, const Form<Value>& form) {
    fields_.push_back(
        {name, form.expected, form.shape,
         [=](const Given& given, T& into) { into.*field = form.read(given); },
         [=](const T& from) { return from.*field == T().*field ? "" : form.write(from.*field); }});
  }

  T read(const Given& table) const {
    T value;
    for (const auto& [name, given] : table.entries()) {
      const auto field = std::ranges::find(fields_, name, &Field::name);
      if (field == fields_.end()) refuse_unknown(name, given);
      field->read(given.within(name, field->expected), value);
    }
    return value;
  }

  std::string write(const T& value) const {
    std::vector<std::string> texts;
    for (const Field& field : fields_) {
      const std::string text = field.write(value);
      if (!text.empty()) texts.push_back(field.name + " = " + text);
    }
    return fmt::format("{{ {} }}", fmt::join(texts, ", "));
  }

  std::string shape() const {
    std::vector<std::pair<std::string, std::string>> shapes;
    shapes.reserve(fields_.size());
    for (const Field& field : fields_) shapes.emplace_back(field.name, field.shape);
    return shape::table(shapes);
  }

 private:
  struct Field {
    std::string name;
    std::string expected;
    std::string shape;
    std::function<void(const Given&, T&)> read;
    std::function<std::string(const T&)> write;
  };

  [[noreturn]] void refuse_unknown(const std::string& name, const Given& given) const {
    std::vector<std::string> names(fields_.size());
    std::ranges::transform(fields_, names.begin(), &Field::name);
    const auto nearest = nearest_name(name, names);
    given.refuse(fmt::format("it has no key {}; {}", toml_text(excerpt(name)),
                             nearest ? fmt::format("did you mean {}?", *nearest)
                                     : fmt::format("its keys are {}", fmt::join(names, ", "))));
  }

  std::vector<Field> fields_;
};

}  // namespace actorpp::dsl
