#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <utility>
#include <vector>

namespace actorpp {

/// A read-only list whose elements come from their index. One with an element for each worker
/// thus takes the same memory in a job of any size.
template <class Element>
class ComputedList {
 public:
  struct Iterator {
    using value_type = Element;
    using difference_type = std::ptrdiff_t;

    Element operator*() const { return (*list)[index]; }
    Iterator& operator++() { return *this = {list, index + 1}; }
    Iterator operator++(int) { return std::exchange(*this, {list, index + 1}); }
    bool operator==(const Iterator&) const = default;

    const ComputedList* list = nullptr;
    int64_t index = 0;
  };

  ComputedList() = default;
  /// `at` must own what it reads.
  ComputedList(int64_t size, std::function<Element(int64_t index)> at)
      : size_(size), at_(std::move(at)) {}
  ComputedList(std::vector<Element> elements) : size_(std::ssize(elements)) {
    at_ = [kept = std::make_shared<const std::vector<Element>>(std::move(elements))](
              int64_t index) { return (*kept)[index]; };
  }
  ComputedList(std::initializer_list<Element> elements)
      : ComputedList(std::vector<Element>(elements)) {}

  int64_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  Element operator[](int64_t index) const { return at_(index); }
  Element front() const { return at_(0); }
  Element back() const { return at_(size_ - 1); }
  Iterator begin() const { return {this, 0}; }
  Iterator end() const { return {this, size_}; }

  /// Likewise computed.
  template <class Function>
  auto transformed(const Function& function) const {
    return ComputedList<std::invoke_result_t<Function, Element>>(
        size_, [at = at_, function](int64_t index) { return function(at(index)); });
  }
  std::vector<Element> to_vector() const {
    std::vector<Element> elements(size_);
    std::ranges::copy(*this, elements.begin());
    return elements;
  }

 private:
  int64_t size_ = 0;
  std::function<Element(int64_t)> at_;
};

}  // namespace actorpp
