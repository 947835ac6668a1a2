#pragma once

// What the templates of rpc.hpp are made of. Nothing here is for direct use.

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

namespace rankwise::rpc {

class Agent;
class Outcome;
struct Reference;

/// Values on their way. Tensors and references stay apart from the bytes, so that they need no copy and no type.
struct Parcel {
  std::string bytes{};
  std::vector<at::Tensor> tensors{};
  std::vector<std::shared_ptr<Reference>> references{};
  bool skips_bytes = false;  ///< For one who only looks for the tensors.

  void put(const void* data, size_t size) {
    if (!skips_bytes && size > 0) {
      bytes.append(static_cast<const char*>(data), size);
    }
  }
};

/// Takes values out of a parcel in the order in which they were put in. Throws c10::Error if it holds too few.
class Reader {
 public:
  explicit Reader(Parcel& parcel) : parcel_(parcel) {}

  std::string_view bytes(size_t count, size_t width = 1);
  at::Tensor tensor();
  std::shared_ptr<Reference> reference();

 private:
  Parcel& parcel_;
  size_t bytes_ = 0;
  size_t tensors_ = 0;
  size_t references_ = 0;
};

/// For a type that can travel: `name()`, which is the same under every compiler, `put` and `take`.
template <typename T>
struct Codec {};

template <typename T>
concept Sendable = requires { Codec<T>::name(); };

template <typename... T>
void put(Parcel& parcel, const T&... values) {
  (Codec<T>::put(parcel, values), ...);
}

template <typename T>
T take(Reader& reader) {
  return Codec<T>::take(reader);
}

template <typename... T>
std::string names() {
  std::string text;
  ((text += (text.empty() ? "" : ", ") + Codec<T>::name()), ...);
  return text;
}

/// Stands for void.
struct Nothing {};

template <typename T>
using Stored = std::conditional_t<std::is_void_v<T>, Nothing, std::remove_cvref_t<T>>;

template <typename Result, typename... Arguments>
const std::string& signature_of() {
  static const std::string kText = names<Stored<Result>>() + "(" + names<Stored<Arguments>...>() + ")";
  return kText;
}

template <>
struct Codec<Nothing> {
  static std::string name() { return "void"; }
  static void put(Parcel& /*parcel*/, Nothing /*value*/) {}
  static Nothing take(Reader& /*reader*/) { return {}; }
};

template <>
struct Codec<bool> {
  static std::string name() { return "bool"; }
  static void put(Parcel& parcel, bool value) { parcel.put(value ? "1" : "0", 1); }
  static bool take(Reader& reader) { return reader.bytes(1) == "1"; }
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
  static void put(Parcel& parcel, T value) { parcel.put(&value, sizeof value); }
  static T take(Reader& reader) {
    T value;
    const std::string_view bytes = reader.bytes(sizeof value);
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }
};

template <>
struct Codec<std::string> {
  static std::string name() { return "string"; }
  static void put(Parcel& parcel, std::string_view text) {
    rpc::put(parcel, text.size());
    parcel.put(text.data(), text.size());
  }
  static std::string take(Reader& reader) { return std::string(reader.bytes(rpc::take<size_t>(reader))); }
};

template <>
struct Codec<at::Tensor> {
  static std::string name() { return "Tensor"; }
  static void put(Parcel& parcel, const at::Tensor& tensor) {
    rpc::put(parcel, tensor.defined());
    if (tensor.defined()) {
      parcel.tensors.push_back(tensor);
    }
  }
  static at::Tensor take(Reader& reader) { return rpc::take<bool>(reader) ? reader.tensor() : at::Tensor(); }
};

template <Sendable T>
struct Codec<std::optional<T>> {
  static std::string name() { return "optional<" + names<T>() + ">"; }
  static void put(Parcel& parcel, const std::optional<T>& value) {
    value ? rpc::put(parcel, true, *value) : rpc::put(parcel, false);
  }
  static std::optional<T> take(Reader& reader) {
    return rpc::take<bool>(reader) ? std::optional<T>(std::in_place, rpc::take<T>(reader)) : std::nullopt;
  }
};

template <Sendable T>
struct Codec<std::vector<T>> {
  static std::string name() { return "vector<" + names<T>() + ">"; }
  static void put(Parcel& parcel, const std::vector<T>& values) {
    rpc::put(parcel, values.size());
    if constexpr (Number<T>) {
      parcel.put(values.data(), values.size() * sizeof(T));
    } else {
      for (const T& value : values) {
        rpc::put(parcel, value);
      }
    }
  }
  static std::vector<T> take(Reader& reader) {
    const auto count = rpc::take<size_t>(reader);
    std::vector<T> values;
    if constexpr (Number<T>) {
      const std::string_view bytes = reader.bytes(count, sizeof(T));
      values.resize(count);
      bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());
    }
    while (values.size() < count) {
      values.push_back(rpc::take<T>(reader));
    }
    return values;
  }
};

template <Sendable... T>
struct Codec<std::tuple<T...>> {
  static std::string name() { return "tuple<" + names<T...>() + ">"; }
  static void put(Parcel& parcel, const std::tuple<T...>& values) {
    std::apply([&](const T&... each) { rpc::put(parcel, each...); }, values);
  }
  // Only braces evaluate from left to right.
  static std::tuple<T...> take([[maybe_unused]] Reader& reader) { return std::tuple<T...>{rpc::take<T>(reader)...}; }
};

template <Sendable Key, Sendable T>
struct Codec<std::map<Key, T>> {
  static std::string name() { return "map<" + names<Key, T>() + ">"; }
  static void put(Parcel& parcel, const std::map<Key, T>& values) {
    rpc::put(parcel, values.size());
    for (const auto& [key, value] : values) {
      rpc::put(parcel, key, value);
    }
  }
  static std::map<Key, T> take(Reader& reader) {
    std::map<Key, T> values;
    for (auto count = rpc::take<size_t>(reader); count > 0; --count) {
      Key key = rpc::take<Key>(reader);
      values.emplace(std::move(key), rpc::take<T>(reader));
    }
    return values;
  }
};

/// An object whose type only the templates know.
struct Value {
  std::shared_ptr<void> object{};
  void (*put)(Parcel&, const void*) = nullptr;  ///< Null if the type cannot travel.

  template <typename T>
  static Value of(T object) {
    Value value{std::make_shared<T>(std::move(object))};
    if constexpr (Sendable<T>) {
      value.put = [](Parcel& parcel, const void* each) { rpc::put(parcel, *static_cast<const T*>(each)); };
    }
    return value;
  }

  template <typename T, typename Body>
  static Value returned_by(const Body& body) {
    if constexpr (std::is_void_v<T>) {
      body();
      return of(Nothing());
    } else {
      return of<Stored<T>>(body());
    }
  }

  template <typename T>
  static Value taken(Reader& reader) {
    return of(take<Stored<T>>(reader));
  }

  template <typename T>
  [[nodiscard]] Stored<T>& as() const {
    return *static_cast<Stored<T>*>(object.get());
  }
};

using Take = Value (*)(Reader&);
using Patience = std::optional<std::chrono::milliseconds>;

struct Handler {
  std::string signature;
  std::function<Value(Worker&, Reader&)> run;
};

struct Request {
  std::string_view function;
  std::string_view signature;
  Parcel arguments{};
  bool keeps = false;  ///< The callee keeps the result, and answers with a reference.
  Take take = nullptr;
};

const Value& await(Outcome& outcome);
bool has_ended(const Outcome& outcome);
std::shared_ptr<Outcome> chain(const std::shared_ptr<Outcome>& outcome, std::function<Value(const Value&)> next);

const std::string& owner_of(const Reference& reference);
const Value& local_value(const Reference& reference);
std::shared_ptr<Outcome> fetch(const std::shared_ptr<Reference>& reference, Take take, Patience timeout);

}  // namespace rankwise::rpc
