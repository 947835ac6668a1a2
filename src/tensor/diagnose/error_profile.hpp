#pragma once

#include <string>

#include "check/judge/noise.hpp"

namespace rankwise::check {

/// "rows", "columns", or "slices along dimension 1".
std::string slices_noun(size_t dim, size_t dims);

/// What kind of part of a tensor of `shape` the spans are: "rows", "columns" or "elements".
std::string describe_cut(const Spans& spans, const tensor::Shape& shape);

struct Location {
  std::string text;  ///< Such as "columns 8-15 (80 of 160 elements); the rest is identical".
  report::ErrorMap map;
};

/// Where in a wrong tensor the error lies.
Location locate_error(const Target& target, const Limit& limit);

}  // namespace rankwise::check
