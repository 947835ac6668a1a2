#pragma once

#include <stdexcept>
#include <unordered_map>

#include "rankwise/comm.hpp"
#include "rankwise/detail/rpc_codec.hpp"

// Typed remote calls between the ranks of a group.
namespace rankwise {

/// A call failed on `worker()`, or got no answer from it. Mistakes that the caller can detect throw c10::Error.
class RemoteError : public std::runtime_error {
 public:
  enum class Cause : std::uint8_t { kException, kTimeout, kLost };

  RemoteError(Cause cause, std::string worker, const std::string& message)
      : std::runtime_error(message), cause_(cause), worker_(std::move(worker)) {}

  [[nodiscard]] Cause cause() const { return cause_; }
  [[nodiscard]] const std::string& worker() const { return worker_; }

 private:
  Cause cause_;
  std::string worker_;
};

/// The name and type of a function, for caller and callee: `constexpr Function<double(at::Tensor)> kNorm{"norm"};`
///
/// The function may take and return tensors, numbers, bool, std::string, Remote, and vectors, optionals, tuples and
/// maps of those.
template <typename Signature>
struct Function;

template <typename Result, typename... Arguments>
struct Function<Result(Arguments...)> {
  static_assert((runtime::Sendable<runtime::Stored<Result>> && ... && runtime::Sendable<runtime::Stored<Arguments>>),
                "a remote function takes and returns tensors, numbers, bool, std::string, Remote, and std::vector, "
                "std::optional, std::tuple and std::map of those");

  std::string_view name;
};

/// The functions that a worker offers to its callers. Not thread-safe.
class Functions {
 public:
  /// `body` takes the arguments, optionally after a `Worker&`. Many threads may run it at once.
  template <typename Result, typename... Arguments, typename Body>
  Functions& add(Function<Result(Arguments...)> function, Body body) {
    const auto run = [body = std::move(body)](Worker& worker, runtime::PayloadReader& reader) {
      const auto invoke = [&](runtime::Stored<Arguments>&&... arguments) -> decltype(auto) {
        if constexpr (std::is_invocable_v<const Body&, Worker&, runtime::Stored<Arguments>...>) {
          return body(worker, std::move(arguments)...);
        } else {
          return body(std::move(arguments)...);
        }
      };
      auto arguments = runtime::take<std::tuple<runtime::Stored<Arguments>...>>(reader);
      return runtime::AnyValue::returned_by<Result>([&] { return std::apply(invoke, std::move(arguments)); });
    };
    return insert(function.name, {runtime::signature_of<Result, Arguments...>(), run});
  }

 private:
  friend class Worker;
  Functions& insert(std::string_view name, runtime::Handler&& handler);

  std::map<std::string, runtime::Handler> handlers_;
};

/// A pending result. Copies share it, and may outlive the worker. Dropping them cancels nothing. Thread-safe.
template <typename T>
class Future {
 public:
  explicit Future(std::shared_ptr<runtime::FutureState> state) : state_(std::move(state)) {}

  /// Blocks until the result or its error has arrived. Later work on this thread's current streams runs after the
  /// result's tensors are written.
  T get() const { return static_cast<T>(runtime::await(*state_).template as<T>()); }

  /// Whether `get` would not block.
  [[nodiscard]] bool ready() const { return runtime::has_ended(*state_); }

  /// Runs `next(result)` on one of the worker's threads, where it may block and make calls. An error skips it and is
  /// passed on. If it returns a Future<U>, so does `then`.
  template <typename Next>
  auto then(Next next) const {
    const auto invoke = [next = std::move(next)]([[maybe_unused]] const runtime::AnyValue& value) {
      if constexpr (std::is_void_v<T>) {
        return next();
      } else {
        return next(std::as_const(value.as<T>()));
      }
    };
    return chain(invoke, std::type_identity<decltype(invoke(runtime::AnyValue()))>());
  }

 private:
  template <typename U, typename Step>
  Future<U> chain(const Step& step, std::type_identity<U> /*result*/) const {
    return Future<U>(runtime::chain(state_, [step](const runtime::AnyValue& value) {
      return runtime::AnyValue::returned_by<U>([&] { return step(value); });
    }));
  }

  template <typename U, typename Step>
  Future<U> chain(const Step& step, std::type_identity<Future<U>> /*result*/) const {
    return chain([step](const runtime::AnyValue& value) { return step(value).get(); }, std::type_identity<U>());
  }

  std::shared_ptr<runtime::FutureState> state_;
};

/// Refers to a value that stays on the worker that owns it, until no worker has a Remote for it. It can be passed to
/// any worker and returned from any. Thread-safe; guarding the value is up to its users.
template <typename T>
class Remote {
 public:
  explicit Remote(std::shared_ptr<runtime::Reference> reference) : reference_(std::move(reference)) {}

  [[nodiscard]] const std::string& owner() const { return runtime::owner_of(*reference_); }

  /// Copies the value from its owner, like the result of a call to that worker.
  [[nodiscard]] Future<T> fetch(std::optional<std::chrono::milliseconds> timeout = {}) const
    requires runtime::Sendable<T>
  {
    return Future<T>(runtime::fetch(reference_, runtime::AnyValue::taken<T>, timeout));
  }

  /// The value itself, for its owner only. Orders the current streams as Future::get does.
  [[nodiscard]] T& local() const { return runtime::local_value(*reference_).template as<T>(); }

 private:
  friend struct runtime::Codec<Remote>;
  std::shared_ptr<runtime::Reference> reference_;
};

template <typename T>
struct runtime::Codec<Remote<T>> {
  static std::string name() {
    if constexpr (Sendable<T>) {
      return "Remote<" + type_names<T>() + ">";
    } else {
      return std::string("Remote<") + c10::demangle_type<T>() + ">";
    }
  }
  static void put(Payload& payload, const Remote<T>& remote) { payload.references.push_back(remote.reference_); }
  static Remote<T> take(PayloadReader& reader) { return Remote<T>(reader.reference()); }
};

/// Maps the caller's devices to the callee's, and back for results. The CPU maps to itself unless it is named.
using DeviceMap = std::unordered_map<c10::Device, c10::Device>;

struct WorkerOptions {
  std::chrono::milliseconds timeout = kDefaultTimeout;  ///< For calls that give no timeout of their own.
  std::map<std::string, DeviceMap> device_maps{};       ///< By callee, which may be this worker.
};

/// Whom to call: `"server"`, or with a timeout `{"server", 5s}`.
struct Callee {
  template <std::convertible_to<std::string_view> Name>
  Callee(const Name& worker, std::optional<std::chrono::milliseconds> limit = {})
      : name(std::string_view(worker)), timeout(limit) {}

  std::string name;
  std::optional<std::chrono::milliseconds> timeout;
};

/// Makes and serves one rank's remote calls, and owns the threads that serve them. Thread-safe.
///
/// PendingCalls run concurrently and in no fixed order. Tensors are read where they lie, so leave arguments unchanged
/// until the call has ended. The callee gets its own copies, with no autograd history.
class Worker {
 public:
  /// Every rank of `group`, which must come from `join` or `subgroup`, must call it with a name of its own. The workers
  /// talk in a new group, so this one stays free for other use. PendingCalls may arrive before it returns.
  Worker(const Group& group, const std::string& name, Functions functions = {}, const WorkerOptions& options = {});
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// Shuts down and ignores errors. During stack unwinding the worker leaves at once, and its peers see it as lost.
  ~Worker();

  [[nodiscard]] const std::string& name() const;

  /// The names of all workers, by rank.
  [[nodiscard]] const std::vector<std::string>& names() const;

  template <typename Result, typename... Arguments>
  Result call(const Callee& callee, Function<Result(Arguments...)> function,
              const runtime::Stored<Arguments>&... arguments) {
    return call_async(callee, function, arguments...).get();
  }

  /// Waits for neither the callee nor a stream.
  template <typename Result, typename... Arguments>
  Future<Result> call_async(const Callee& callee, Function<Result(Arguments...)> function,
                            const runtime::Stored<Arguments>&... arguments) {
    return start<Result>(callee, {function.name, runtime::signature_of<Result, Arguments...>()}, arguments...);
  }

  /// Like `call_async`, but the result stays on the callee.
  template <typename Result, typename... Arguments>
  Future<Remote<Result>> remote(const Callee& callee, Function<Result(Arguments...)> function,
                                const runtime::Stored<Arguments>&... arguments) {
    return start<Remote<Result>>(callee, {function.name, runtime::signature_of<Result, Arguments...>(), {}, true},
                                 arguments...);
  }

  /// Makes this worker the owner of a value of any type, such as a module.
  template <typename T>
  [[nodiscard]] Remote<T> keep(T value) {
    return Remote<T>(own(runtime::AnyValue::of(std::move(value))));
  }

  /// Serves calls until every worker has called it and no call or callback is left anywhere. Then throws RemoteError if
  /// a worker was lost. After `timeout` it leaves and throws too. Either way it waits for its own running functions.
  void shutdown(std::optional<std::chrono::milliseconds> timeout = {});

 private:
  template <typename Result, typename... Arguments>
  Future<Result> start(const Callee& callee, runtime::RpcRequest request, const Arguments&... arguments) {
    runtime::put(request.arguments, arguments...);
    request.take = runtime::AnyValue::taken<Result>;
    return Future<Result>(send(callee, std::move(request)));
  }

  std::shared_ptr<runtime::FutureState> send(const Callee& callee, runtime::RpcRequest request);
  std::shared_ptr<runtime::Reference> own(runtime::AnyValue value);

  std::shared_ptr<runtime::Agent> agent_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace rankwise
