#include "check/steps/step_record.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace rankwise::check {
namespace {

using nlohmann::json;

json packed(const GradientSample& sample) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(sample.data());
  return json::binary({bytes, bytes + (sample.size() * sizeof(float))});
}

GradientSample sample_in(const json& value) {
  GradientSample sample(value.get_binary().size() / sizeof(float));
  std::copy_n(value.get_binary().data(), sample.size() * sizeof(float), reinterpret_cast<std::uint8_t*>(sample.data()));
  return sample;
}

json packed(const tensor::Checksum& checksum) { return json::array({checksum.digest, checksum.worst}); }

tensor::Checksum checksum_in(const json& value) { return {value.at(0), value.at(1)}; }

json packed(const std::vector<NamedChecksum>& list) {
  json all = json::array();
  std::ranges::for_each(
      list, [&](const NamedChecksum& each) { all.push_back(json::array({each.name, packed(each.checksum)})); });
  return all;
}

std::vector<NamedChecksum> checksums_in(const json& all) {
  std::vector<NamedChecksum> list;
  std::ranges::for_each(all, [&](const json& each) { list.push_back({each.at(0), checksum_in(each.at(1))}); });
  return list;
}

json packed(const WatchedTensor& tensor) {
  json own = json::array();
  std::ranges::for_each(tensor.own,
                        [&](const OwnPass& pass) { own.push_back(json::array({pass.age, packed(pass.sample)})); });
  return json::array({tensor.name, tensor.shape, tensor.place, tensor.group, tensor.group_size, tensor.reduction,
                      tensor.is_trained, packed(tensor.value), tensor.gradient ? packed(*tensor.gradient) : json(),
                      packed(tensor.state), packed(tensor.seen), packed(tensor.reduced), own,
                      tensor::code_of(tensor.own_dtype), packed(tensor.before)});
}

WatchedTensor tensor_in(const json& fields) {
  WatchedTensor tensor{.name = fields.at(0),
                       .shape = fields.at(1).get<tensor::Shape>(),
                       .place = fields.at(2),
                       .group = fields.at(3),
                       .group_size = fields.at(4),
                       .reduction = fields.at(5),
                       .is_trained = fields.at(6),
                       .value = checksum_in(fields.at(7)),
                       .gradient = fields.at(8).is_null() ? std::nullopt : std::optional(checksum_in(fields[8])),
                       .state = checksums_in(fields.at(9)),
                       .seen = sample_in(fields.at(10)),
                       .reduced = sample_in(fields.at(11)),
                       .before = sample_in(fields.at(14)),
                       .own_dtype = tensor::dtype_from_code(fields.at(13).get<std::string>())};
  std::ranges::for_each(fields[12],
                        [&](const json& pass) { tensor.own.push_back({pass.at(0), sample_in(pass.at(1))}); });
  return tensor;
}

}  // namespace

std::string encode(const StepRecord& record) {
  json tensors = json::array();
  std::ranges::for_each(record.tensors, [&](const WatchedTensor& tensor) { tensors.push_back(packed(tensor)); });
  std::string bytes;
  json::to_msgpack(json{{"optimizer", record.optimizer},
                        {"step", record.step},
                        {"learning_rates", record.learning_rates},
                        {"inputs", packed(record.inputs)},
                        {"first_nan", record.first_nan},
                        {"first_nan_call", record.first_nan_call},
                        {"tensors", std::move(tensors)},
                        {"failure", record.failure}},
                   bytes);
  return bytes;
}

StepRecord decode_step(std::string_view bytes) {
  const json fields = json::from_msgpack(bytes);
  StepRecord record{.optimizer = fields.at("optimizer"),
                    .step = fields.at("step"),
                    .learning_rates = fields.at("learning_rates").get<std::vector<double>>(),
                    .inputs = checksums_in(fields.at("inputs")),
                    .first_nan = fields.at("first_nan"),
                    .first_nan_call = fields.at("first_nan_call"),
                    .failure = fields.at("failure")};
  std::ranges::transform(fields.at("tensors"), std::back_inserter(record.tensors), tensor_in);
  return record;
}

}  // namespace rankwise::check
