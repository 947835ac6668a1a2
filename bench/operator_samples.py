"""Run PyTorch's own OpInfo samples, forward, backward and in place, as a program for `rankwise ops`.

rankwise ops --every-call bench/operator_samples.py [--dtypes float32,bfloat16,float16] [--only REGEX]
"""

import argparse
import re
import warnings
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import (
    foreach_binary_op_db,
    foreach_other_op_db,
    foreach_pointwise_op_db,
    foreach_reduce_op_db,
    foreach_unary_op_db,
    op_db,
)
from torch.utils._pytree import tree_leaves

FOREACH = [
    *foreach_unary_op_db,
    *foreach_binary_op_db,
    *foreach_pointwise_op_db,
    *foreach_reduce_op_db,
    *foreach_other_op_db,
]


def run_sample(info: Any, sample: Any) -> None:
    options = {name: value for name, value in sample.kwargs.items() if name not in ("disable_fastpath", "zero_size")}
    result = info(sample.input, *sample.args, **options)
    outputs = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.requires_grad]
    inputs = [each for each in tree_leaves([sample.input, sample.args]) if getattr(each, "requires_grad", False)]
    if outputs and inputs:
        torch.autograd.grad(outputs, inputs, [torch.randn_like(each) for each in outputs], allow_unused=True)
    if info.inplace_variant is not None and not sample.broadcasts_input:
        with torch.no_grad():
            info.inplace_variant(sample.input, *sample.args, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", default="float32,bfloat16,float16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="a regular expression for the samples' operators")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    ran = refused = 0
    for dtype in (getattr(torch, name) for name in args.dtypes.split(",")):
        for info in [*op_db, *FOREACH]:
            if not re.search(args.only, info.name) or not info.supports_dtype(dtype, args.device):
                continue
            has_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes(args.device)
            torch.manual_seed(args.seed)
            for sample in info.sample_inputs(args.device, dtype, requires_grad=has_gradients, set_seed=not args.seed):
                try:
                    run_sample(info, sample)
                    ran += 1
                except Exception:
                    refused += 1  # PyTorch's own tests expect or skip these.
    print(f"{ran} samples ran, and PyTorch refused {refused}")


if __name__ == "__main__":
    main()
