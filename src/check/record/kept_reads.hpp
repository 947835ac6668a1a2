#pragma once

#include <ATen/core/Tensor.h>

#include <set>
#include <string>

// Tells whether a program computes with the parameters of a model that it does not train, as it does to average them.
namespace rankwise::check {

/// Gives the storage of `data` a label. Only the thread that calls watch_reads may call this.
void label_for_reads(const at::Tensor& data, const std::string& label);

/// Starts or stops watching the calling thread's operators. Returns the labels that they have read since the last call.
std::set<std::string> watch_reads(bool is_on);

}  // namespace rankwise::check
