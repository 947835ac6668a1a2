#include <ranges>

#include "runtime/rpc/agent.hpp"

namespace rankwise {

Functions& Functions::insert(std::string_view name, runtime::Handler&& handler) {
  TORCH_CHECK_VALUE(!name.empty(), "Functions::add: the name is empty");
  const auto [place, is_new] = handlers_.try_emplace(std::string(name), std::move(handler));
  TORCH_CHECK_VALUE(is_new, "Functions::add: \"", name, "\" is registered already, as ", place->second.signature,
                    "; give each function a name of its own");
  return *this;
}

Worker::Worker(const Group& group, const std::string& name, Functions functions, const WorkerOptions& options) {
  TORCH_CHECK_VALUE(options.timeout.count() > 0, "Worker: the timeout must be positive, got ", options.timeout.count(),
                    " ms");
  runtime::WorkerDirectory directory(group, name, functions.handlers_, options.device_maps);
  std::vector<runtime::Handler> handlers;
  std::ranges::move(functions.handlers_ | std::views::values, std::back_inserter(handlers));
  agent_ = std::make_shared<runtime::Agent>(*this, std::move(directory), std::move(handlers), options.timeout);
  try {
    agent_->start();
  } catch (...) {
    agent_->leave("it could not start: " + runtime::text_of(std::current_exception()));
    throw;
  }
}

Worker::~Worker() {
  std::string why = "it was destroyed while an exception was under way";
  if (std::uncaught_exceptions() <= exceptions_) {
    try {
      shutdown();
    } catch (...) {
      why = runtime::text_of(std::current_exception());
    }
  }
  agent_->leave(why);
}

const std::string& Worker::name() const { return agent_->directory().name(); }

const std::vector<std::string>& Worker::names() const { return agent_->directory().names(); }

void Worker::shutdown(std::optional<std::chrono::milliseconds> timeout) { agent_->shutdown(timeout); }

std::shared_ptr<runtime::FutureState> Worker::send(const Callee& callee, runtime::RpcRequest request) {
  const int rank = agent_->directory().rank_of(callee.name);
  runtime::Message message{.kind = request.keeps ? runtime::MessageKind::kKeep : runtime::MessageKind::kCall,
                           .subject = agent_->directory().number_of(request.function, request.signature, rank),
                           .payload = std::move(request.arguments)};
  return agent_->call(rank, request.function, std::move(message), request.take, callee.timeout);
}

std::shared_ptr<runtime::Reference> Worker::own(runtime::AnyValue value) { return agent_->keep(std::move(value)); }

std::shared_ptr<runtime::FutureState> runtime::fetch(const std::shared_ptr<Reference>& reference, Decoder take,
                                                     OptionalTimeout timeout) {
  const std::shared_ptr<Agent> agent = reference->agent.lock();
  TORCH_CHECK(agent, "fetch from worker \"", reference->owner_name, "\": the caller has shut down");
  return agent->call(reference->owner, "Remote::fetch",
                     {.kind = MessageKind::kFetch, .payload = {.references = {reference}}}, take, timeout);
}

}  // namespace rankwise
