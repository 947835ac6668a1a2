#include "runtime/rpc/message.hpp"

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/mman.h>

#include <algorithm>

namespace rankwise::runtime {
namespace {

using Shape = std::vector<std::int64_t>;

/// A frame costs about as much as copying this many bytes.
constexpr size_t kLargestInBody = size_t{4} << 10U;

/// Small tensors get frames of their own once the body is this long.
constexpr size_t kFullBody = size_t{1} << 20U;

constexpr std::uint64_t kLargestTensor = std::uint64_t{1} << 46U;
constexpr size_t kHugePage = size_t{2} << 20U;

bool fills_its_memory(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor();
}

void put_tensor(Payload& body, const at::Tensor& given, c10::Device device, std::vector<Frame>& frames) {
  const at::Tensor tensor = fills_its_memory(given) ? given : copy_to(c10::kCPU, given);
  const std::span bytes(static_cast<const std::byte*>(tensor.const_data_ptr()), tensor.nbytes());
  const bool in_body = bytes.empty() || (bytes.size() <= kLargestInBody && body.bytes.size() < kFullBody);
  put(body, static_cast<std::int8_t>(device.type()), device.index(), static_cast<std::int8_t>(tensor.scalar_type()),
      tensor.sizes().vec(), tensor.strides().vec(), in_body);
  if (in_body) {
    body.put(bytes.data(), bytes.size());
  } else {
    frames.push_back({bytes, std::make_shared<c10::Storage>(tensor.storage())});
  }
}

c10::Device take_device(PayloadReader& body) {
  const auto type = static_cast<c10::DeviceType>(take<std::int8_t>(body));
  TORCH_CHECK(c10::isValidDeviceType(type), "there is no device type ", static_cast<int>(type));
  return {type, take<c10::DeviceIndex>(body)};
}

/// Returns a tensor of the encoded dtype and layout, with no values yet.
at::Tensor take_tensor(PayloadReader& body) {
  const auto dtype = static_cast<at::ScalarType>(take<std::int8_t>(body));
  TORCH_CHECK(dtype >= at::kByte && dtype < at::ScalarType::Undefined && !c10::isQIntType(dtype),
              "there is no plain dtype ", static_cast<int>(dtype));
  const auto sizes = take<Shape>(body);
  const auto strides = take<Shape>(body);
  const auto layout = [&] { return fmt::format("a tensor has sizes {} and strides {}", sizes, strides); };
  const auto is_negative = [](std::int64_t each) { return each < 0; };
  TORCH_CHECK(sizes.size() == strides.size() && std::ranges::none_of(sizes, is_negative) &&
                  std::ranges::none_of(strides, is_negative),
              layout());
  std::uint64_t count = 0;
  TORCH_CHECK(!c10::safe_multiplies_u64(sizes, &count) && count <= kLargestTensor, layout(), ", which is too large");
  at::Tensor tensor = at::empty({static_cast<std::int64_t>(count)}, at::TensorOptions(c10::kCPU).dtype(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  TORCH_CHECK(tensor.is_non_overlapping_and_dense(), layout(), ", which leave gaps or overlap");
  return tensor;
}

/// Faulting in fresh memory page by page takes longer than the transfer. This is only a hint, so it may fail.
void ask_for_huge_pages(std::span<std::byte> bytes) {
  if (bytes.size() >= 2 * kHugePage) {
    bytes = bytes.subspan(-reinterpret_cast<std::uintptr_t>(bytes.data()) % kHugePage);
    ::madvise(bytes.data(), bytes.size() / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

/// An upper bound, not counting the tensors in the body, which kFullBody bounds.
size_t body_size(const Payload& payload) {
  constexpr size_t kPerItem = 24;
  size_t size = payload.bytes.size() + (kPerItem * (1 + payload.references.size() + payload.tensors.size()));
  for (const at::Tensor& tensor : payload.tensors) {
    size += 2 * sizeof(std::int64_t) * tensor.dim();
  }
  return size;
}

}  // namespace

std::string_view PayloadReader::bytes(size_t count, size_t width) {
  const std::string_view rest = std::string_view(payload_.bytes).substr(bytes_);
  TORCH_CHECK(count <= rest.size() / width, "the message ends early: expected ", count, " x ", width,
              " more bytes, got ", rest.size());
  bytes_ += count * width;
  return rest.substr(0, count * width);
}

at::Tensor PayloadReader::tensor() {
  TORCH_CHECK(tensors_ < payload_.tensors.size(), "the message ends early: expected more than ", tensors_, " tensors");
  return std::move(payload_.tensors[tensors_++]);
}

std::shared_ptr<Reference> PayloadReader::reference() {
  TORCH_CHECK(references_ < payload_.references.size(), "the message ends early: expected more than ", references_,
              " references");
  return std::move(payload_.references[references_++]);
}

void require_sendable(const Payload& payload, const std::function<std::string()>& where) {
  for (const at::Tensor& tensor : payload.tensors) {
    TORCH_CHECK_VALUE(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(), where(),
                      ": only plain strided tensors can travel, got a ",
                      tensor.is_nested() ? "nested" : (tensor.is_quantized() ? "quantized" : c10::str(tensor.layout())),
                      " one; send the tensors that it is made of");
    // FSDP shrinks a parameter's storage to nothing and leaves its shape.
    TORCH_CHECK_VALUE(tensor.numel() == 0 || tensor._is_zerotensor() || !tensor.is_cpu() ||
                          (tensor.has_storage() && tensor.storage().nbytes() > 0),
                      where(), ": a tensor of shape ", tensor.sizes(), " has no memory; was it freed?");
  }
  TORCH_CHECK_VALUE(body_size(payload) <= kLargestBody, where(), ": the values other than tensors take ",
                    body_size(payload), " bytes, and at most ", kLargestBody, " can travel; put the data in a tensor");
}

std::vector<Frame> encode(const Message& message) {
  std::vector<Frame> frames;
  Payload body;
  body.bytes.reserve(kFirstFrameBytes);
  body.bytes.resize(sizeof(MessageHeader));
  put(body, message.payload.bytes, message.leases, message.payload.tensors.size());
  for (size_t i = 0; i < message.payload.tensors.size(); ++i) {
    put_tensor(body, message.payload.tensors[i], message.devices[i], frames);
  }
  const MessageHeader header{.kind = message.kind,
                             .call = message.call,
                             .subject = message.subject,
                             .body = body.bytes.size() - sizeof header};
  std::memcpy(body.bytes.data(), &header, sizeof header);
  body.bytes.resize(std::max(body.bytes.size(), kFirstFrameBytes));

  const auto owner = std::make_shared<std::string>(std::move(body.bytes));
  const auto bytes = std::as_bytes(std::span(*owner));
  if (bytes.size() > kFirstFrameBytes) {
    frames.insert(frames.begin(), {bytes.subspan(kFirstFrameBytes), owner});
  }
  frames.insert(frames.begin(), {bytes.first(kFirstFrameBytes), owner});
  return frames;
}

Message decode(const std::function<void(std::span<std::byte>)>& receive) {
  Payload whole{.bytes = std::string(kFirstFrameBytes, '\0')};
  receive(std::as_writable_bytes(std::span(whole.bytes)));
  MessageHeader header;
  std::memcpy(&header, whole.bytes.data(), sizeof header);
  TORCH_CHECK(header.magic == MessageHeader::kMagic,
              fmt::format("the header begins with {:#x}, expected {:#x}; do all workers run one version of Rankwise?",
                          header.magic, MessageHeader::kMagic));
  TORCH_CHECK(header.kind <= MessageKind::kLast, "the header's kind is ", static_cast<std::uint32_t>(header.kind),
              ", expected at most ", static_cast<std::uint32_t>(MessageKind::kLast));
  TORCH_CHECK(header.body <= kLargestBody + (2 * kFullBody), "the header announces ", header.body,
              " bytes, and at most ", kLargestBody, " can travel");
  whole.bytes.resize(sizeof header + header.body);
  if (whole.bytes.size() > kFirstFrameBytes) {
    receive(std::as_writable_bytes(std::span(whole.bytes)).subspan(kFirstFrameBytes));
  }

  PayloadReader body(whole);
  body.bytes(sizeof header);
  Message message{.kind = header.kind, .call = header.call, .subject = header.subject};
  message.payload.bytes = take<std::string>(body);
  message.leases = take<std::vector<Lease>>(body);
  for (auto count = take<size_t>(body); count > 0; --count) {
    message.devices.push_back(take_device(body));
    const at::Tensor& tensor = message.payload.tensors.emplace_back(take_tensor(body));
    const std::span bytes(static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.nbytes());
    if (take<bool>(body)) {
      body.bytes(bytes.size()).copy(reinterpret_cast<char*>(bytes.data()), bytes.size());
    } else {
      ask_for_huge_pages(bytes);
      receive(bytes);
    }
  }
  return message;
}

}  // namespace rankwise::runtime
