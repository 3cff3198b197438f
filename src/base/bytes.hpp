#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>

// Values to bytes and back, between processes of one program. A struct that is not trivially
// copyable lists its members in a `fields` function in its namespace.
namespace actorpp {

template <class T>
concept Sequence = requires(T& sequence) { sequence.resize(0); };
template <class T>
concept Variant = requires { std::variant_size<T>::value; };

template <class T>
void write_bytes(std::string& out, const T& value) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    out.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (Sequence<T>) {
    write_bytes(out, value.size());
    for (const auto& element : value) write_bytes(out, element);
  } else if constexpr (Variant<T>) {
    write_bytes(out, value.index());
    std::visit([&](const auto& held) { write_bytes(out, held); }, value);
  } else {
    std::apply([&](const auto&... member) { (write_bytes(out, member), ...); },
               fields(const_cast<T&>(value)));
  }
}

/// Removes `count` bytes from the front of `in`.
inline std::string_view take_bytes(std::string_view& in, size_t count) {
  if (in.size() < count) throw std::runtime_error("a message between ranks was cut off");
  const std::string_view front = in.substr(0, count);
  in.remove_prefix(count);
  return front;
}

template <class T>
T read_bytes(std::string_view& in) {
  T value{};
  if constexpr (std::is_trivially_copyable_v<T>) {
    const std::string_view bytes = take_bytes(in, sizeof value);
    std::memcpy(static_cast<void*>(&value), bytes.data(), bytes.size());
  } else if constexpr (Sequence<T>) {
    value.resize(read_bytes<size_t>(in));
    for (auto& element : value) element = read_bytes<typename T::value_type>(in);
  } else if constexpr (Variant<T>) {
    const auto index = read_bytes<size_t>(in);
    [&]<size_t... Index>(std::index_sequence<Index...>) {
      ((Index == index ? void(value = read_bytes<std::variant_alternative_t<Index, T>>(in))
                       : void()),
       ...);
    }(std::make_index_sequence<std::variant_size_v<T>>());
  } else {
    std::apply(
        [&]<class... Member>(Member&... member) { ((member = read_bytes<Member>(in)), ...); },
        fields(value));
  }
  return value;
}

template <class T>
std::string to_bytes(const T& value) {
  std::string bytes;
  write_bytes(bytes, value);
  return bytes;
}

template <class T>
T from_bytes(std::string_view bytes) {
  return read_bytes<T>(bytes);
}

}  // namespace actorpp
