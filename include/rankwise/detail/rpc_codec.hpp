#pragma once

// The serialisation and type erasure behind the templates of rpc.hpp. Not for direct use.

#include <ATen/core/Tensor.h>
#include <c10/util/Type.h>

#include <chrono>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

namespace rankwise {
class Worker;
}  // namespace rankwise

namespace rankwise::runtime {

class Agent;
class FutureState;
struct Reference;

/// Serialised values. Tensors and references are kept apart from the bytes, so that they need no copy and no type.
struct Payload {
  std::string bytes{};
  std::vector<at::Tensor> tensors{};
  std::vector<std::shared_ptr<Reference>> references{};
  bool skips_bytes = false;  ///< Set by a caller that only wants to list the tensors.

  void put(const void* data, size_t size) {
    if (!skips_bytes && size > 0) {
      bytes.append(static_cast<const char*>(data), size);
    }
  }
};

/// Reads the values of a payload in the order in which they were put. Throws c10::Error if it holds too few.
class PayloadReader {
 public:
  explicit PayloadReader(Payload& payload) : payload_(payload) {}

  std::string_view bytes(size_t count, size_t width = 1);
  at::Tensor tensor();
  std::shared_ptr<Reference> reference();

 private:
  Payload& payload_;
  size_t bytes_ = 0;
  size_t tensors_ = 0;
  size_t references_ = 0;
};

/// Specialised for each sendable type, with `put`, `take`, and a `name()` that is the same under every compiler.
template <typename T>
struct Codec {};

template <typename T>
concept Sendable = requires { Codec<T>::name(); };

template <typename... T>
void put(Payload& payload, const T&... values) {
  (Codec<T>::put(payload, values), ...);
}

template <typename T>
T take(PayloadReader& reader) {
  return Codec<T>::take(reader);
}

template <typename... T>
std::string type_names() {
  std::string text;
  ((text += (text.empty() ? "" : ", ") + Codec<T>::name()), ...);
  return text;
}

/// The stored form of void.
struct Nothing {};

template <typename T>
using Stored = std::conditional_t<std::is_void_v<T>, Nothing, std::remove_cvref_t<T>>;

template <typename Result, typename... Arguments>
const std::string& signature_of() {
  static const std::string kText = type_names<Stored<Result>>() + "(" + type_names<Stored<Arguments>...>() + ")";
  return kText;
}

template <>
struct Codec<Nothing> {
  static std::string name() { return "void"; }
  static void put(Payload& /*payload*/, Nothing /*value*/) {}
  static Nothing take(PayloadReader& /*reader*/) { return {}; }
};

template <>
struct Codec<bool> {
  static std::string name() { return "bool"; }
  static void put(Payload& payload, bool value) { payload.put(value ? "1" : "0", 1); }
  static bool take(PayloadReader& reader) { return reader.bytes(1) == "1"; }
};

template <typename T>
concept Number = std::is_arithmetic_v<T> && !std::is_same_v<T, bool>;

template <Number T>
struct Codec<T> {
  static std::string name() {
    return (std::is_floating_point_v<T> ? "float"
            : std::is_signed_v<T>       ? "int"
                                        : "uint") +
           std::to_string(8 * sizeof(T));
  }
  static void put(Payload& payload, T value) { payload.put(&value, sizeof value); }
  static T take(PayloadReader& reader) {
    T value;
    const std::string_view bytes = reader.bytes(sizeof value);
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }
};

template <>
struct Codec<std::string> {
  static std::string name() { return "string"; }
  static void put(Payload& payload, std::string_view text) {
    runtime::put(payload, text.size());
    payload.put(text.data(), text.size());
  }
  static std::string take(PayloadReader& reader) { return std::string(reader.bytes(runtime::take<size_t>(reader))); }
};

template <>
struct Codec<at::Tensor> {
  static std::string name() { return "Tensor"; }
  static void put(Payload& payload, const at::Tensor& tensor) {
    runtime::put(payload, tensor.defined());
    if (tensor.defined()) {
      payload.tensors.push_back(tensor);
    }
  }
  static at::Tensor take(PayloadReader& reader) { return runtime::take<bool>(reader) ? reader.tensor() : at::Tensor(); }
};

template <Sendable T>
struct Codec<std::optional<T>> {
  static std::string name() { return "optional<" + type_names<T>() + ">"; }
  static void put(Payload& payload, const std::optional<T>& value) {
    value ? runtime::put(payload, true, *value) : runtime::put(payload, false);
  }
  static std::optional<T> take(PayloadReader& reader) {
    return runtime::take<bool>(reader) ? std::optional<T>(std::in_place, runtime::take<T>(reader)) : std::nullopt;
  }
};

template <Sendable T>
struct Codec<std::vector<T>> {
  static std::string name() { return "vector<" + type_names<T>() + ">"; }
  static void put(Payload& payload, const std::vector<T>& values) {
    runtime::put(payload, values.size());
    if constexpr (Number<T>) {
      payload.put(values.data(), values.size() * sizeof(T));
    } else {
      for (const T& value : values) {
        runtime::put(payload, value);
      }
    }
  }
  static std::vector<T> take(PayloadReader& reader) {
    const auto count = runtime::take<size_t>(reader);
    std::vector<T> values;
    if constexpr (Number<T>) {
      const std::string_view bytes = reader.bytes(count, sizeof(T));
      values.resize(count);
      bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());
    }
    while (values.size() < count) {
      values.push_back(runtime::take<T>(reader));
    }
    return values;
  }
};

template <Sendable... T>
struct Codec<std::tuple<T...>> {
  static std::string name() { return "tuple<" + type_names<T...>() + ">"; }
  static void put(Payload& payload, const std::tuple<T...>& values) {
    std::apply([&](const T&... each) { runtime::put(payload, each...); }, values);
  }
  // Braces, because only they evaluate their elements from left to right.
  static std::tuple<T...> take([[maybe_unused]] PayloadReader& reader) {
    return std::tuple<T...>{runtime::take<T>(reader)...};
  }
};

template <Sendable Key, Sendable T>
struct Codec<std::map<Key, T>> {
  static std::string name() { return "map<" + type_names<Key, T>() + ">"; }
  static void put(Payload& payload, const std::map<Key, T>& values) {
    runtime::put(payload, values.size());
    for (const auto& [key, value] : values) {
      runtime::put(payload, key, value);
    }
  }
  static std::map<Key, T> take(PayloadReader& reader) {
    std::map<Key, T> values;
    for (auto count = runtime::take<size_t>(reader); count > 0; --count) {
      Key key = runtime::take<Key>(reader);
      values.emplace(std::move(key), runtime::take<T>(reader));
    }
    return values;
  }
};

/// A type-erased object.
struct AnyValue {
  std::shared_ptr<void> object{};
  void (*put)(Payload&, const void*) = nullptr;  ///< Null if the type is not sendable.

  template <typename T>
  static AnyValue of(T object) {
    AnyValue value{std::make_shared<T>(std::move(object))};
    if constexpr (Sendable<T>) {
      value.put = [](Payload& payload, const void* each) { runtime::put(payload, *static_cast<const T*>(each)); };
    }
    return value;
  }

  template <typename T, typename Body>
  static AnyValue returned_by(const Body& body) {
    if constexpr (std::is_void_v<T>) {
      body();
      return of(Nothing());
    } else {
      return of<Stored<T>>(body());
    }
  }

  template <typename T>
  static AnyValue taken(PayloadReader& reader) {
    return of(take<Stored<T>>(reader));
  }

  template <typename T>
  [[nodiscard]] Stored<T>& as() const {
    return *static_cast<Stored<T>*>(object.get());
  }
};

using Decoder = AnyValue (*)(PayloadReader&);
using OptionalTimeout = std::optional<std::chrono::milliseconds>;

struct Handler {
  std::string signature;
  std::function<AnyValue(Worker&, PayloadReader&)> run;
};

struct RpcRequest {
  std::string_view function;
  std::string_view signature;
  Payload arguments{};
  bool keeps = false;  ///< The callee keeps the result, and answers with a reference.
  Decoder take = nullptr;
};

const AnyValue& await(FutureState& state);
bool has_ended(const FutureState& state);
std::shared_ptr<FutureState> chain(const std::shared_ptr<FutureState>& state,
                                   std::function<AnyValue(const AnyValue&)> next);

const std::string& owner_of(const Reference& reference);
const AnyValue& local_value(const Reference& reference);
std::shared_ptr<FutureState> fetch(const std::shared_ptr<Reference>& reference, Decoder take, OptionalTimeout timeout);

}  // namespace rankwise::runtime
