#pragma once

#include <c10/util/Exception.h>

#include <exception>
#include <optional>
#include <string>

namespace actorpp {

/// See describe_errors_with.
inline std::optional<std::string> (*error_describer)(const std::exception&) = nullptr;

/// An exception's text, without the backtrace that LibTorch appends. Out of memory says what to
/// change.
inline std::string text_of(const std::exception& error) {
  if (const auto described = error_describer ? error_describer(error) : std::nullopt) {
    return *described;
  }
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  std::string text = from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error) == nullptr) return text;
  // The rest of a GPU's message is advice for Python.
  return text.substr(0, text.find(" If reserved but unallocated")) +
         "\nTo need less, raise pipeline.chunks, set pipeline.recompute = true, give this stage "
         "fewer blocks in pipeline.layers, or use more stages; `actorpp check` prints what each "
         "needs";
}

/// The text of whatever `work` throws, which is empty only if it throws nothing.
template <class Work>
std::string failure_in(const Work& work) {
  try {
    work();
    return {};
  } catch (const std::exception& error) {
    const std::string text = text_of(error);
    return text.empty() ? "an exception without text" : text;
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

}  // namespace actorpp
