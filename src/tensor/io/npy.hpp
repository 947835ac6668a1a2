#pragma once

#include "tensor/io/stored.hpp"
#include "tensor/io/zip_archive.hpp"

// NumPy's files. Both functions read headers only, and throw an Error that leaves the file's name to the caller.
namespace rankwise::tensor {

StoredTensor index_npy(const SharedContainer& file);

/// The arrays by name, without ".npy".
StoredTensors index_npz(const ZipArchive& archive);

}  // namespace rankwise::tensor
