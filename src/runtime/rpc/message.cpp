#include "runtime/rpc/message.hpp"

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/mman.h>

#include <algorithm>

namespace rankwise::rpc {
namespace {

using Shape = std::vector<std::int64_t>;

/// A piece costs about as much as copying this many bytes.
constexpr size_t kLargestInBody = size_t{4} << 10U;

/// Tiny tensors stay out of a body that is this long already.
constexpr size_t kFullBody = size_t{1} << 20U;

constexpr std::uint64_t kLargestTensor = std::uint64_t{1} << 46U;
constexpr size_t kHugePage = size_t{2} << 20U;

bool fills_its_memory(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor();
}

void put_tensor(Parcel& body, const at::Tensor& given, c10::Device device, std::vector<Piece>& pieces) {
  const at::Tensor tensor = fills_its_memory(given) ? given : copy_to(c10::kCPU, given);
  const std::span bytes(static_cast<const std::byte*>(tensor.const_data_ptr()), tensor.nbytes());
  const bool in_body = bytes.empty() || (bytes.size() <= kLargestInBody && body.bytes.size() < kFullBody);
  put(body, static_cast<std::int8_t>(device.type()), device.index(), static_cast<std::int8_t>(tensor.scalar_type()),
      tensor.sizes().vec(), tensor.strides().vec(), in_body);
  if (in_body) {
    body.put(bytes.data(), bytes.size());
  } else {
    pieces.push_back({bytes, std::make_shared<c10::Storage>(tensor.storage())});
  }
}

c10::Device take_device(Reader& body) {
  const auto type = static_cast<c10::DeviceType>(take<std::int8_t>(body));
  TORCH_CHECK(c10::isValidDeviceType(type), "there is no device type ", static_cast<int>(type));
  return {type, take<c10::DeviceIndex>(body)};
}

/// Of the right dtype and layout, and not yet filled.
at::Tensor take_tensor(Reader& body) {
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

/// Not counting the tensors in the body, which kFullBody bounds.
size_t body_size(const Parcel& parcel) {
  constexpr size_t kPerItem = 24;
  size_t size = parcel.bytes.size() + (kPerItem * (1 + parcel.references.size() + parcel.tensors.size()));
  for (const at::Tensor& tensor : parcel.tensors) {
    size += 2 * sizeof(std::int64_t) * tensor.dim();
  }
  return size;
}

}  // namespace

std::string_view Reader::bytes(size_t count, size_t width) {
  const std::string_view rest = std::string_view(parcel_.bytes).substr(bytes_);
  TORCH_CHECK(count <= rest.size() / width, "the message ends early: expected ", count, " x ", width,
              " more bytes, got ", rest.size());
  bytes_ += count * width;
  return rest.substr(0, count * width);
}

at::Tensor Reader::tensor() {
  TORCH_CHECK(tensors_ < parcel_.tensors.size(), "the message ends early: expected more than ", tensors_, " tensors");
  return std::move(parcel_.tensors[tensors_++]);
}

std::shared_ptr<Reference> Reader::reference() {
  TORCH_CHECK(references_ < parcel_.references.size(), "the message ends early: expected more than ", references_,
              " references");
  return std::move(parcel_.references[references_++]);
}

void require_sendable(const Parcel& parcel, const std::function<std::string()>& where) {
  for (const at::Tensor& tensor : parcel.tensors) {
    TORCH_CHECK_VALUE(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(), where(),
                      ": only plain strided tensors can travel, got a ",
                      tensor.is_nested() ? "nested" : (tensor.is_quantized() ? "quantized" : c10::str(tensor.layout())),
                      " one; send the tensors that it is made of");
    // FSDP shrinks a parameter's storage to nothing and leaves its shape.
    TORCH_CHECK_VALUE(tensor.numel() == 0 || tensor._is_zerotensor() || !tensor.is_cpu() ||
                          (tensor.has_storage() && tensor.storage().nbytes() > 0),
                      where(), ": a tensor of shape ", tensor.sizes(), " has no memory; was it freed?");
  }
  TORCH_CHECK_VALUE(body_size(parcel) <= kLargestBody, where(), ": the values other than tensors take ",
                    body_size(parcel), " bytes, and at most ", kLargestBody, " can travel; put the data in a tensor");
}

std::vector<Piece> encode(const Message& message) {
  std::vector<Piece> pieces;
  Parcel body;
  body.bytes.reserve(kFirstPiece);
  body.bytes.resize(sizeof(Header));
  put(body, message.parcel.bytes, message.loans, message.parcel.tensors.size());
  for (size_t i = 0; i < message.parcel.tensors.size(); ++i) {
    put_tensor(body, message.parcel.tensors[i], message.devices[i], pieces);
  }
  const Header header{.kind = message.kind,
                      .call = message.call,
                      .subject = message.subject,
                      .body = body.bytes.size() - sizeof header};
  std::memcpy(body.bytes.data(), &header, sizeof header);
  body.bytes.resize(std::max(body.bytes.size(), kFirstPiece));

  const auto owner = std::make_shared<std::string>(std::move(body.bytes));
  const auto bytes = std::as_bytes(std::span(*owner));
  if (bytes.size() > kFirstPiece) {
    pieces.insert(pieces.begin(), {bytes.subspan(kFirstPiece), owner});
  }
  pieces.insert(pieces.begin(), {bytes.first(kFirstPiece), owner});
  return pieces;
}

Message decode(const std::function<void(std::span<std::byte>)>& receive) {
  Parcel whole{.bytes = std::string(kFirstPiece, '\0')};
  receive(std::as_writable_bytes(std::span(whole.bytes)));
  Header header;
  std::memcpy(&header, whole.bytes.data(), sizeof header);
  TORCH_CHECK(header.magic == Header::kMagic,
              fmt::format("the header begins with {:#x}, expected {:#x}; do all workers run one version of Rankwise?",
                          header.magic, Header::kMagic));
  TORCH_CHECK(header.kind <= Kind::kLast, "the header's kind is ", static_cast<std::uint32_t>(header.kind),
              ", expected at most ", static_cast<std::uint32_t>(Kind::kLast));
  TORCH_CHECK(header.body <= kLargestBody + (2 * kFullBody), "the header announces ", header.body,
              " bytes, and at most ", kLargestBody, " can travel");
  whole.bytes.resize(sizeof header + header.body);
  if (whole.bytes.size() > kFirstPiece) {
    receive(std::as_writable_bytes(std::span(whole.bytes)).subspan(kFirstPiece));
  }

  Reader body(whole);
  body.bytes(sizeof header);
  Message message{.kind = header.kind, .call = header.call, .subject = header.subject};
  message.parcel.bytes = take<std::string>(body);
  message.loans = take<std::vector<Loan>>(body);
  for (auto count = take<size_t>(body); count > 0; --count) {
    message.devices.push_back(take_device(body));
    const at::Tensor& tensor = message.parcel.tensors.emplace_back(take_tensor(body));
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

}  // namespace rankwise::rpc
