#include "runtime/data_parallel/unit.hpp"

#include <torch/csrc/autograd/function_hook.h>

#include <set>

#include "runtime/data_parallel/shard_scheduler.hpp"

namespace rankwise::runtime {
namespace {

using Visit = std::function<void(const std::string& prefix, const torch::nn::Module& module)>;

/// Visits the module, and the submodules that belong to no inner unit.
void visit_own(const torch::nn::Module& module, const std::string& prefix, const MeshContext& mesh,
               const Visit& visit) {
  visit(prefix, module);
  for (const auto& child : module.named_children()) {
    if (const auto wrapper = wrapper_of(*child.value(), mesh); !wrapper || !wrapper->sharded_call) {
      visit_own(*child.value(), prefix + child.key() + ".", mesh, visit);
    }
  }
}

struct ReadyHook final : torch::autograd::PostAccumulateGradHook {
  ReadyHook(std::weak_ptr<Bucket> owner, size_t member) : bucket(std::move(owner)), index(member) {}

  void operator()(const at::Tensor& /*tensor*/) override {
    if (const auto alive = bucket.lock()) {
      alive->gradients.mark_ready(index);
    }
  }

  std::weak_ptr<Bucket> bucket;
  size_t index;
};

/// Fills buckets in the model's order. A large block gets a bucket of its own, so that its gradient is never copied.
class BucketBuilder {
 public:
  BucketBuilder(Unit& unit, const ShardOptions& options, const std::shared_ptr<MeshContext>& mesh)
      : unit_(unit), options_(options), mesh_(mesh) {}

  void add(const FlatShard::Member& member) {
    const at::Tensor& tensor = member.block->tensor;
    const auto bytes = static_cast<std::int64_t>(tensor.nbytes());
    if (2 * bytes >= options_.bucket_bytes) {
      return make({member});
    }
    if (!open_.empty() && (open_.front().block->tensor.dtype() != tensor.dtype() || bytes_ >= options_.bucket_bytes)) {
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
  void make(const std::vector<FlatShard::Member>& members) {
    const at::ScalarType own = members.front().block->tensor.scalar_type();
    const Precision precision = at::isFloatingType(own) ? options_.precision : Precision{};
    const at::ScalarType compute = precision.parameters.value_or(own);
    const NoGradScope no_grad;
    const auto bucket =
        std::make_shared<Bucket>(FlatShard(members, mesh_), compute, precision.reduction.value_or(compute));
    for (size_t i = 0; const FlatShard::Member& member : members) {
      torch::autograd::impl::set_post_acc_grad_hooks(member.block->tensor, std::make_unique<ReadyHook>(bucket, i++));
      member.block->bucket = bucket;
    }
    unit_.buckets.push_back(bucket);
  }

  Unit& unit_;
  const ShardOptions& options_;
  const std::shared_ptr<MeshContext>& mesh_;
  std::vector<FlatShard::Member> open_;
  std::int64_t bytes_ = 0;
};

void require_shardable(const Wrapper& wrapper, const ShardOptions& options, const char* operation) {
  MeshContext& mesh = *wrapper.mesh;
  mesh.refuse_if(wrapper.sharded_call != nullptr, operation, "the module is already replicated or sharded");
  const Precision& precision = options.precision;
  for (const auto& dtype : {precision.parameters, precision.reduction, precision.buffers}) {
    if (dtype && (!at::isFloatingType(*dtype) || at::isFloat8Type(*dtype))) {
      mesh.refuse(operation, fmt::format("a precision must be float16, bfloat16, float32 or float64, got {}",
                                         c10::getDtypeNames(*dtype).first));
    }
  }
  for (const NamedParameter& named : parameters_of(*wrapper.module, mesh)) {
    const at::Tensor& tensor = named.parameter->blocks.front().tensor;
    mesh.refuse_if(tensor.layout() != at::kStrided, operation, "{} is a {}, and must be dense", named.name,
                   tensor.toString());
  }
}

}  // namespace

Buckets buckets_of(const std::vector<NamedParameter>& parameters) {
  Buckets buckets;
  std::set<std::shared_ptr<Bucket>> seen;
  for (const NamedParameter& named : parameters) {
    for (const Block& block : named.parameter->blocks) {
      if (seen.insert(block.bucket.lock()).second) {
        buckets.push_back(block.bucket.lock());
      }
    }
  }
  std::ranges::reverse(buckets);
  return buckets;
}

void make_unit(Wrapper& wrapper, const ShardOptions& options, const char* operation) {
  require_shardable(wrapper, options, operation);
  MeshContext& mesh = *wrapper.mesh;
  auto unit = std::make_shared<Unit>(Unit{{}, options.precision.parameters, options.reshard_after_forward});
  BucketBuilder builder(*unit, options, wrapper.mesh);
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
      for (Block& block : parameter->blocks) {
        if (auto tied = block.bucket.lock(); tied && std::ranges::count(unit->buckets, tied) == 0) {
          unit->buckets.push_back(std::move(tied));
        } else if (!tied) {
          parameter->cut ? void() : mesh.broadcast(block.tensor.variable_data());
          builder.add({prefix + item.key().substr(0, item.key().rfind('#')), parameter, &block});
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
  builder.close();
  wrapper.sharded_call = [unit, &mesh](Tensors inputs, const Forward& body) {
    // An argument that is given twice stays one tensor.
    for (const at::Tensor& input : Tensors(inputs)) {
      const auto is_it = [&](const at::Tensor& each) { return each.is_same(input); };
      if (unit->compute && input.defined() && input.is_floating_point() && std::ranges::any_of(inputs, is_it)) {
        std::ranges::replace_if(inputs, is_it, input.to(*unit->compute));
      }
    }
    return ShardScheduler::of(mesh).call(unit, [&] { return body(inputs); });
  };
}

void replicate(const AnyParallel& module, const ShardOptions& options) {
  Wrapper& wrapper = Wrapper::of(module);
  wrapper.mesh->refuse_if(wrapper.mesh->fsdp->getSize() > 1, "replicate",
                          "it shards nothing; use fully_shard, or make fsdp 1");
  make_unit(wrapper, options, "replicate");
}

void fully_shard(const AnyParallel& module, const ShardOptions& options) {
  make_unit(Wrapper::of(module), options, "fully_shard");
}

}  // namespace rankwise::runtime
