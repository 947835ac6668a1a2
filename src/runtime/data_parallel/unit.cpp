#include <fmt/format.h>

#include <set>

#include "rankwise/parallel.hpp"
#include "runtime/trainer/unit.hpp"
#include "runtime/trainer/wrapper.hpp"

namespace rankwise::parallel {
namespace {

using Visit = std::function<void(const std::string& prefix, const torch::nn::Module& module)>;

/// The module, and those below it that no inner unit has.
void visit_own(const torch::nn::Module& module, const std::string& prefix, const Context& mesh, const Visit& visit) {
  visit(prefix, module);
  for (const auto& child : module.named_children()) {
    if (const auto wrapper = wrapper_of(*child.value(), mesh); !wrapper || !wrapper->unit) {
      visit_own(*child.value(), prefix + child.key() + ".", mesh, visit);
    }
  }
}

/// Fills buckets in the model's order. A large piece goes alone, so that its gradient is never copied.
class Packer {
 public:
  Packer(Unit& unit, const ShardOptions& options, const std::shared_ptr<Context>& mesh)
      : unit_(unit), options_(options), mesh_(mesh) {}

  void add(const Bucket::Member& member) {
    const at::Tensor& tensor = member.piece->tensor;
    const auto bytes = static_cast<std::int64_t>(tensor.nbytes());
    if (2 * bytes >= options_.bucket_bytes) {
      return make({member});
    }
    if (!open_.empty() && (open_.front().piece->tensor.dtype() != tensor.dtype() || bytes_ >= options_.bucket_bytes)) {
      close();
    }
    open_.push_back(member);
    bytes_ += bytes;
  }

  void close() {
    if (!open_.empty()) {
      make(std::exchange(open_, {}));
    }
    bytes_ = 0;
  }

 private:
  void make(const std::vector<Bucket::Member>& members) {
    const at::ScalarType own = members.front().piece->tensor.scalar_type();
    const Precision precision = at::isFloatingType(own) ? options_.precision : Precision{};
    const at::ScalarType compute = precision.parameters.value_or(own);
    unit_.buckets.push_back(Bucket::make(members, compute, precision.reduction.value_or(compute), mesh_));
  }

  Unit& unit_;
  const ShardOptions& options_;
  const std::shared_ptr<Context>& mesh_;
  std::vector<Bucket::Member> open_;
  std::int64_t bytes_ = 0;
};

void require_shardable(const Wrapper& wrapper, const ShardOptions& options, const char* operation) {
  Context& mesh = *wrapper.mesh;
  if (wrapper.unit) {
    mesh.refuse(operation, "the module is already replicated or sharded");
  }
  const Precision& precision = options.precision;
  for (const auto& dtype : {precision.parameters, precision.reduction, precision.buffers}) {
    if (dtype && (!at::isFloatingType(*dtype) || at::isFloat8Type(*dtype))) {
      mesh.refuse(operation, fmt::format("a precision must be float16, bfloat16, float32 or float64, got {}",
                                         c10::getDtypeNames(*dtype).first));
    }
  }
  for (const NamedParameter& named : parameters_of(*wrapper.module, mesh)) {
    const at::Tensor& tensor = named.parameter->pieces.front().tensor;
    if (tensor.layout() != at::kStrided) {
      mesh.refuse(operation, fmt::format("{} is a {}, and must be dense", named.name, tensor.toString()));
    }
  }
}

}  // namespace

void make_unit(Wrapper& wrapper, const ShardOptions& options, const char* operation) {
  require_shardable(wrapper, options, operation);
  Context& mesh = *wrapper.mesh;
  auto unit = std::make_shared<Unit>(Unit{{}, options.precision.parameters, options.reshard_after_forward});
  Packer packer(*unit, options, wrapper.mesh);
  std::set<const Parameter*> seen;
  visit_own(*wrapper.module, "", mesh, [&](const std::string& prefix, const torch::nn::Module& module) {
    for (const auto& item : module.named_parameters(false)) {
      if (!item.value().defined()) {
        continue;
      }
      const std::shared_ptr<Parameter> parameter = Parameter::of(item.value(), mesh);
      if (!seen.insert(parameter.get()).second) {
        continue;
      }
      for (Piece& piece : parameter->pieces) {
        if (auto tied = piece.bucket.lock(); tied && std::ranges::count(unit->buckets, tied) == 0) {
          unit->buckets.push_back(std::move(tied));
        } else if (!tied) {
          parameter->cut ? void() : mesh.broadcast(piece.tensor.variable_data());
          packer.add({prefix + item.key().substr(0, item.key().rfind('#')), parameter, &piece});
        }
      }
    }
    for (const at::Tensor& buffer : module.buffers(false)) {
      if (options.precision.buffers && buffer.is_floating_point()) {
        buffer.set_data(buffer.to(*options.precision.buffers));
      }
      mesh.broadcast(buffer);
    }
  });
  packer.close();
  wrapper.unit = std::move(unit);
}

void replicate(const AnyParallel& module, const ShardOptions& options) {
  Wrapper& wrapper = Wrapper::of(module);
  if (wrapper.mesh->fsdp->getSize() > 1) {
    wrapper.mesh->refuse("replicate", "it shards nothing; use fully_shard, or make fsdp 1");
  }
  make_unit(wrapper, options, "replicate");
}

void fully_shard(const AnyParallel& module, const ShardOptions& options) {
  make_unit(Wrapper::of(module), options, "fully_shard");
}

}  // namespace rankwise::parallel
