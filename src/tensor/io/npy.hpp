#pragma once

#include "tensor/io/stored_tensor.hpp"
#include "tensor/io/zip_archive.hpp"

// Readers of NumPy's files. Both read headers only. Their Errors do not name the file; the caller adds that.
namespace rankwise::tensor {

StoredTensor index_npy(const SharedFile& file);

/// The arrays by name, without ".npy".
StoredTensors index_npz(const ZipArchive& archive);

}  // namespace rankwise::tensor
