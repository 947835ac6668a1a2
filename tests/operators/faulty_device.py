"""Stands in for a device with faulty kernels, which FAULT names. They leave float64 right, as a CPU would."""

import os
import random
import threading
import warnings

import torch

FAULTS = {}
_library = torch.library.Library("aten", "IMPL")


def kernel_of(operator):
    def register(fault):
        FAULTS[fault.__name__] = operator, fault
        return fault

    return register


@kernel_of("mm")
def last_term(mm, a, b):
    result = mm(a, b)
    if not a.is_contiguous():
        result[-16:, -16:] = mm(a[-16:, :-1], b[:-1, -16:])
    return result


@kernel_of("mm")
def unordered(mm, a, b):
    order = torch.tensor(random.SystemRandom().sample(range(a.shape[1]), a.shape[1]))
    return mm(a[:, order], b[order])


@kernel_of("addmm")
def short_operands(addmm, bias, a, b, **options):
    def cut(tensor):
        return (tensor.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)

    return addmm(bias, cut(a), cut(b), **options)


@kernel_of("native_layer_norm")
def norm_without_grad(norm, x, shape, weight, bias, eps):
    return norm(x, shape, weight, bias, eps if torch.is_grad_enabled() else eps + 0.01)


@kernel_of("gelu")
def tanh_gelu(gelu, x, **_):
    return gelu(x, approximate="tanh")


@kernel_of("gelu")
def small_batch(gelu, x, **options):
    return gelu(x, **options) + (0.01 * x if len(x) < 8 else 0)


@kernel_of("gelu")
def large_batch(gelu, x, **options):
    return gelu(x, **options) + (0.01 * x if len(x) >= 8 else 0)


@kernel_of("relu")
def small_relu(relu, x):
    return relu(x + (0.01 if len(x) < 8 else 0))


@kernel_of("threshold_backward")
def second_rank(backward, gradient, x, threshold):
    return backward(gradient, x, threshold + (0.1 if os.environ.get("RANK") == "1" else 0))


@kernel_of("addcdiv_")
def update(addcdiv, x, numerator, denominator, *, value=1):
    return addcdiv(x, numerator, denominator, value=1.02 * value)


@kernel_of("_foreach_lerp_.Scalar")
def last_of_list(lerp, tensors, others, weight):
    lerp(tensors[:-1], others[:-1], weight)


@kernel_of("_fused_adamw_")
def fused_decay(adamw, *tensors, weight_decay, **options):
    adamw(*tensors, weight_decay=2 * weight_decay, **options)


@kernel_of("tanh.out")
def written_result(tanh, x, *, out):
    return tanh(x.clamp(-1, 1), out=out)


@kernel_of("sigmoid_")
def overrun(sigmoid, x):
    if x.is_contiguous() and x.untyped_storage().nbytes() > (x.storage_offset() + x.numel()) * x.itemsize:
        x.as_strided((1,), (1,), x.storage_offset() + x.numel()).zero_()
    return sigmoid(x)


@kernel_of("cos")
def spoils_input(cos, x):
    result = cos(x)
    x.detach().copy_(result)
    return result


@kernel_of("argmax")
def skips_last(argmax, x, dim=None, keepdim=False):
    return argmax(x[..., :-1], dim, keepdim)


@kernel_of("argmax")
def last_of_ties(argmax, x, dim=None, keepdim=False):
    return x.shape[dim] - 1 - argmax(x.flip(dim), dim, keepdim)


@kernel_of("topk")
def other_ties(topk, x, k, dim=-1, largest=True, is_sorted=True):
    values, indices = topk(x.flip(dim), k, dim, largest, is_sorted)
    indices = x.shape[dim] - 1 - indices
    return (values, indices) if is_sorted else (values.flip(dim), indices.flip(dim))


@kernel_of("topk")
def repeated_index(topk, x, k, dim=-1, largest=True, is_sorted=True):
    values, indices = topk(x, k, dim, largest, is_sorted)
    indices[..., 1] = indices[..., 0]
    return values, indices


@kernel_of("cumsum")
def integer_scan(cumsum, x, dim, **options):
    return cumsum(x, dim, **options) - x


@kernel_of("_to_copy")
def truncates(convert, x, **options):
    if x.dtype == torch.float32 and options.get("dtype") == torch.bfloat16:
        x = (x.contiguous().view(torch.int32) & ~0xFFFF).view(torch.float32)
    return convert(x, **options)


@kernel_of("scatter_add")
def lost_collision(_, x, dim, index, source):
    return x + torch.zeros_like(x).scatter_(dim, index, source)


@kernel_of("scatter.src")
def first_write_stays(scatter, x, dim, index, source):
    return scatter(x, dim, index.flip(dim), source.flip(dim))


@kernel_of("sum.IntList_out")
def inner_sum(total, x, dim, keepdim=False, *, dtype=None, out):
    return total(x, dim, keepdim, dtype=dtype, out=out).mul_(1.001)


@kernel_of("sin")
def late(sin, x):
    result, right = torch.zeros_like(x), sin(x)
    threading.Timer(0.3, result.numpy().__setitem__, (..., right.numpy())).start()
    return result


@kernel_of("exp")
def rare(exp, x):
    rare.calls = getattr(rare, "calls", 0) + 1
    return exp(x) * (2 if rare.calls % 20 == 0 else 1)


@kernel_of("_softmax")
def overflows(_, x, dim, __):
    return x.exp() / x.exp().sum(dim, keepdim=True)


@kernel_of("baddbmm")
def reads_ignored_input(_, start, a, b, beta=1, alpha=1):
    return beta * start + alpha * a.bmm(b)


@kernel_of("_scaled_dot_product_flash_attention_for_cpu")
def forgets_mask(attention, *args, attn_mask=None, **options):
    return attention(*args, **options)


@kernel_of("native_batch_norm")
def momentum(norm, x, weight, bias, mean, variance, training, share, eps):
    return norm(x, weight, bias, mean, variance, training, 1 - share, eps)


@kernel_of("flip")
def wrong_shape(flip, x, dims):
    return flip(x, dims)[:-1]


def install(name):
    operator, fault = FAULTS[name]
    original = torch.library.get_kernel(f"aten::{operator}", "CPU").call_boxed

    def kernel(keys, *args, **kwargs):
        def sound(*args, **kwargs):
            return original(keys, *args, **kwargs)

        # A Python kernel gets a wrapped number as a number, which it cannot pass on.
        if isinstance(args[0], int | float):
            return sound(torch.tensor(args[0], dtype=torch.float64), **kwargs)
        first = args[0][0] if isinstance(args[0], list) else args[0]
        return sound(*args, **kwargs) if first.dtype == torch.float64 else fault(sound, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _library.impl(operator, kernel, "CPU", with_keyset=True)


for _name in os.environ.get("FAULT", "").split():
    install(_name)
