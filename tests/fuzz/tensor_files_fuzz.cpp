// Opens each input as `rankwise diff` would, then reads every tensor. The only failure allowed is an Error.
#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "tensor/checkpoint/contents.hpp"
#include "tensor/checkpoint/format.hpp"
#include "tensor/checkpoint/pickles.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

/// A temporary folder for the input, and for a shard that an index can name.
struct Folder {
  Folder() {
    std::string name = fs::temp_directory_path() / "rankwise-fuzz-XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) {
      std::abort();
    }
    path = name;
    const std::string header = R"({"w":{"dtype":"F32","shape":[256],"data_offsets":[0,1024]}})";
    std::ofstream(path / "shard") << static_cast<char>(header.size()) << std::string(7, '\0') << header
                                  << std::string(1024, 'x');
  }
  ~Folder() { fs::remove_all(path); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  fs::path path;
};

// With strides of zero a small file may hold a huge tensor, so only a box at each end is read. The buffer has the exact
// size, so that ASan sees an overrun.
void read_corners(const tensor::StoredTensor& tensor) {
  if (tensor::numel_of(tensor.shape) == 0) {
    return;
  }
  const tensor::StoredSource source(tensor);
  tensor::Box box{tensor::Shape(tensor.shape.size(), 0), tensor.shape};
  while (tensor::numel_of(box.extent) > 16384) {
    *std::max_element(box.extent.begin(), box.extent.end()) /= 2;
  }
  std::vector<std::byte> buffer(tensor::numel_of(box.extent) * tensor::size_of(tensor.dtype));
  source.read(box, buffer.data());
  for (size_t i = 0; i < tensor.shape.size(); ++i) {
    box.extent[i] -= box.extent[i] / 3;
    box.origin[i] = tensor.shape[i] - box.extent[i];
  }
  source.read(box, std::vector<std::byte>(tensor::numel_of(box.extent) * tensor::size_of(tensor.dtype)).data());
}

std::vector<tensor::Entries> open_input(std::string_view input, const fs::path& file) {
  if (input.starts_with("{\"name\"")) {
    return tensor::parse_pickle_index(input, {file}, tensor::input_file(file));
  }
  if (tensor::identify_format(tensor::input_file(file)) == tensor::FileFormat::kTorch) {
    return {};
  }
  return tensor::open_checkpoints({file}, {"/bin/false"});
}

void try_input(std::string_view input) {
  static const Folder folder;
  const fs::path file = folder.path / "input";
  fs::remove(file);  // Some file systems flush a file that is truncated and written again.
  std::ofstream(file, std::ios::binary) << input;
  try {
    for (const tensor::Entries& entries : open_input(input, file)) {
      for (const auto& entry : entries) {
        if (const auto* tensor = std::get_if<tensor::StoredTensor>(&entry.second)) {
          read_corners(*tensor);
        }
      }
    }
  } catch (const base::Error& error) {
    if (std::string_view(error.what()).find(folder.path.string()) == std::string_view::npos) {
      throw;  // Every refusal must name the file.
    }
  }
}

}  // namespace
}  // namespace rankwise

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, size_t size) {
  rankwise::try_input({reinterpret_cast<const char*>(data), size});
  return 0;
}
