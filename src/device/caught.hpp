#pragma once

#include <exception>
#include <string>

#include "device/failure.hpp"

namespace actorpp {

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
