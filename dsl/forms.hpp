#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "dsl/given.hpp"
#include "dsl/shapes.hpp"
#include "dsl/toml_text.hpp"

// The kinds of value that keys take.
namespace actorpp::dsl {

template <class T>
struct Form {
  std::string expected;  // completes "must be ..."
  std::string shape;     // the same, as a JSON Schema
  std::function<T(const Given&)> read;
  std::function<std::string(const T&)> write = [](const T& value) { return toml_text(value); };
};

inline Form<bool> flag() { return {"true or false", shape::flag(), &Given::flag}; }

template <class T>
Form<T> whole(int64_t low, int64_t high) {
  return {fmt::format("a whole number from {} to {}", low, high), shape::whole(low, high),
          [=](const Given& given) { return static_cast<T>(given.whole(low, high)); }};
}

inline Form<double> number(std::string expected, Interval interval) {
  return {std::move(expected), shape::number(interval),
          [=](const Given& given) { return given.number(interval); }};
}
inline Form<double> positive() { return number("a number above 0", {.without_low = true}); }
inline Form<double> not_negative() { return number("a number, 0 or above", {}); }
inline Form<double> fraction() {
  return number("a number from 0 to below 1", {.high = 1, .without_high = true});
}

/// One of `words`, which stand in the order of T's values.
template <class T>
Form<T> choice(const std::vector<std::string>& words) {
  return {fmt::format("\"{}\"", fmt::join(words, "\" or \"")), shape::words(words),
          [=](const Given& given) { return static_cast<T>(given.choice(words)); },
          [=](const T& value) { return toml_text(words.at(static_cast<size_t>(value))); }};
}

template <class T>
Form<std::optional<T>> or_auto(const Form<T>& form) {
  return {form.expected + ", or \"auto\"", shape::either({form.shape, shape::words({"auto"})}),
          [=](const Given& given) -> std::optional<T> {
            if (given.is_word("auto")) return std::nullopt;
            return form.read(given);
          },
          [=](const std::optional<T>& value) { return value ? form.write(*value) : "\"auto\""; }};
}

template <class T>
Form<std::vector<T>> list_of(std::string expected, T (Given::*read)() const) {
  return {std::move(expected), shape::either({shape::text(), shape::list(shape::text())}),
          [=](const Given& given) {
            std::vector<T> values;
            for (const Given& item : given.items()) values.push_back((item.*read)());
            return values;
          },
          toml_list<std::vector<T>>};
}

}  // namespace actorpp::dsl
