"""`assert_close` and `compare` on every kind of input that PyTorch takes."""

import dataclasses
import gc
import inspect
import math
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict

import numpy as np
import pytest
import rankwise
import torch
from agreement import assert_agrees, raised_by
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

A = torch.arange(24.0).reshape(4, 6)
B = A.index_put((torch.tensor(2), torch.tensor(3)), torch.tensor(16.0))


class Subclass(torch.Tensor):
    pass


class CloseToAnything(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return torch.tensor(True) if func is torch.isclose else super().__torch_function__(func, types, args, kwargs)


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    step: int


def per_channel(tensor, zero_points=torch.int64):
    scales = torch.linspace(0.25, 0.5, len(tensor))
    return torch.quantize_per_channel(tensor, scales, torch.ones(len(tensor), dtype=zero_points), 0, torch.quint8)


OFFSETS = torch.tensor([0, 1, 4])
KINDS = {
    "tensor": torch.clone,
    "0-d": lambda x: x[2, 3],
    "transposed": lambda x: x.t(),
    "expanded": lambda x: x.expand(3, 4, 6),
    "requires_grad": lambda x: x.clone().requires_grad_() * 1,
    "inference": torch.inference_mode()(lambda x: x.clone()),
    "parameter": torch.nn.Parameter,
    "subclass": lambda x: x.as_subclass(Subclass),
    "redefining subclass": lambda x: x.as_subclass(CloseToAnything),
    "wrapper subclass": lambda x: TwoTensor(x.clone(), x.clone()),
    "conjugate": lambda x: torch.complex(x, x).conj(),
    "negative": lambda x: torch.complex(x, x).conj().imag,
    "meta": lambda x: x.to("meta"),
    "numpy": lambda x: x.numpy(),
    "numpy in Fortran order": lambda x: np.asfortranarray(x.numpy()),
    "numpy reversed": lambda x: x.numpy()[::-1],
    "numpy scalar": lambda x: x.numpy()[2, 3],
    "float": lambda x: x[2, 3].item(),
    "int": lambda x: int(x[2, 3]),
    "complex": lambda x: complex(x[2, 3]),
    "bool": lambda x: bool(x[2, 3] == 15),
    "none": lambda x: None if x[2, 3] == 15 else 1,
    "text": str,
    "lists": lambda x: x.tolist(),
    "nested containers": lambda x: {"b": [1, (A, x)], "a": OrderedDict(z=None)},
    "dataclass": lambda x: Output(x.clone(), 3),
    "coo": lambda x: x.to_sparse(),
    "coo with other indices": lambda x: (x == x[2, 3] - 1).float().to_sparse(),
    "coo with another count": lambda x: (x > 15).float().to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
    "csc": lambda x: x.to_sparse_csc(),
    "bsr": lambda x: x.to_sparse_bsr((2, 2)),
    "bsc": lambda x: x.to_sparse_bsc((2, 3)),
    "mkldnn": lambda x: x.to_mkldnn(),
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.25, 3, torch.qint8),
    "quantized 0-d": lambda x: torch.quantize_per_tensor(x[2, 3], 0.25, 3, torch.qint32),
    "quantized to 4 bits": lambda x: torch.quantize_per_tensor(x - 10, 1, 0, torch.quint4x2),
    "quantized per channel": per_channel,
    "quantized with float zero points": lambda x: per_channel(x, torch.float32),
    "jagged": lambda x: torch.nested.nested_tensor_from_jagged(x, OFFSETS),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"rtol": 0, "atol": 0}, {"rtol": 0, "atol": 2}], ids=str)
def test_each_kind_of_input_gets_torchs_answer(kind, options):
    make = KINDS[kind]
    assert_agrees(make(A), make(A.clone()), **options)
    assert_agrees(make(B), make(A), **options)


DIFFERENT_ATTRIBUTES = {
    "shape": (A, A[:2]),
    "dtype": (B.bfloat16(), A.half()),
    "float8 and float32": (A.to(torch.float8_e5m2), A),
    "device": (A.to("meta"), A),
    "stride": (A.t().contiguous().t(), A),
    "layout": (B.to_sparse(), A),
    "sparse dtype": (B.to_sparse_csr().double(), A.to_sparse_csr()),
    "sparse dimensions": (A.to_sparse(1), A.to_sparse(2)),
    "quantized or not": (per_channel(A), A),
    "scheme": (per_channel(A), torch.quantize_per_tensor(A, 1, 0, torch.quint8)),
    "quantized dtype": tuple(torch.quantize_per_tensor(A, 1, 0, dtype) for dtype in (torch.qint8, torch.quint8)),
    "class": (torch.nn.Parameter(A), A),
    "array and tensor": (A.numpy(), A),
    "number and tensor": (1.0, torch.tensor(1.0)),
    "int and float": (1, 1.0),
    "length": ({"x": [A]}, {"x": [A, A]}),
    "keys": ({"x": A}, {"y": A}),
    "zero tensor": (torch._efficientzerotensor(4, 6), A),
}
SWITCHES = [{name: False} for name in ("allow_subclasses", "check_device", "check_dtype", "check_layout")]


@pytest.mark.parametrize("pair", DIFFERENT_ATTRIBUTES)
def test_each_check_and_its_switch_get_torchs_answer(pair):
    for options in [{}, {"check_stride": True}, *SWITCHES]:
        assert_agrees(*DIFFERENT_ATTRIBUTES[pair], **options)
        assert_agrees(*reversed(DIFFERENT_ATTRIBUTES[pair]), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"rtol": 0.1},
        {"atol": 0.1},
        {"rtol": -1.0, "atol": 0.0},
        {"rtol": 0.0, "atol": math.nan},
        {"rtol": "0.1", "atol": 0.0},
        {"rtol": np.float32(1e-3), "atol": torch.tensor(1e-3)},
    ],
    ids=str,
)
def test_odd_tolerances_get_torchs_answer(options):
    for actual, expected in ((A, A), (B, A), (A[:0], A[:0]), ([B], [A])):
        assert_agrees(actual, expected, **options)


def test_the_signature_is_torchs():
    def parameters(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert parameters(rankwise.assert_close) == parameters(torch.testing.assert_close)
    assert parameters(rankwise.compare) == parameters(torch.testing.assert_close)[:-1]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}], ids=["tensor", "mapping"])
def test_msg_replaces_or_wraps_the_message(wrap):
    message = rankwise.compare(wrap(B), wrap(A)).message
    assert str(raised_by(rankwise.assert_close, wrap(B), wrap(A), msg="mine")) == "mine"
    assert str(raised_by(rankwise.assert_close, wrap(B), wrap(A), msg=lambda text: f"<{text}>")) == f"<{message}>"


def test_pytest_shows_none_of_our_frames():
    for actual, expected in ((B, A), ([B], [A]), ([A], [])):
        with pytest.raises(AssertionError) as raised:
            rankwise.assert_close(actual, expected)
        assert len(raised.traceback.filter(raised)) == 1


def test_a_failure_leaves_no_cycle_that_holds_the_tensors():
    gc.collect()
    gc.disable()
    try:
        tensor = B.clone()
        alive = weakref.ref(tensor)
        assert not rankwise.compare([tensor, tensor], [A, A[:1]])
        del tensor
        assert alive() is None
    finally:
        gc.enable()


def test_compare_gives_the_statistics_of_the_first_item_that_differs():
    result = rankwise.compare({"w": [A, B], "x": B}, {"w": [A, A], "x": A})
    assert (result.close, result.path, result.count, result.mismatched) == (False, ("w", 1), 24, 1)
    assert (result.max_abs_diff, result.max_abs_index, result.max_rel_index) == (1, (2, 3), (2, 3))
    assert result.max_rel_diff == pytest.approx(1 / 15)
    assert result.error == pytest.approx(1 / A.norm().item(), rel=1e-5)
    assert result.passing_atol == pytest.approx(1, rel=0.1) and result.passing_rtol == pytest.approx(1 / 15, rel=0.1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.close = True


def test_compare_counts_what_passed():
    assert rankwise.compare(A, A) == rankwise.CompareResult(close=True, count=24)
    assert rankwise.compare([A, 1.0, None, A.to("meta")], [A, 1.0, None, A.to("meta")]).count == 25


@pytest.mark.parametrize(
    ("actual", "expected", "cause", "path"),
    [
        (A * 2, A, "scale", ()),
        ([A.double()], [A], "attributes", (0,)),
        ({"x": [A]}, {"x": []}, "structure", ("x",)),
        ([1.0, True], [1.0, False], "values", (1,)),
    ],
)
def test_compare_names_the_cause_and_the_item(actual, expected, cause, path):
    result = rankwise.compare(actual, expected)
    assert (result.cause, result.path) == (cause, path)


def test_no_tolerance_is_offered_for_sparse_indices():
    result = rankwise.compare(torch.eye(2).to_sparse(), torch.eye(2).flip(0).to_sparse())
    assert result.message.startswith("Sparse COO indices") and result.passing_atol is result.passing_rtol is None


@pytest.mark.parametrize(("dtype", "low", "high"), [(torch.int64, -(2**63), 2**63 - 1), (torch.uint64, 0, 2**64 - 1)])
def test_a_difference_beyond_int64_is_exact(dtype, low, high):
    result = rankwise.compare(torch.tensor([high], dtype=dtype), torch.tensor([low], dtype=dtype))
    assert result.max_abs_diff == 2**64 - 1 and f"difference: {2**64 - 1} at index (0,)" in result.message


def test_tensors_under_vmap_and_grad_get_torchs_answer():
    def loss(x):
        assert_agrees(x, x * 1)
        assert_agrees(x, x * 2)
        return x.sum()

    torch.func.grad(loss)(A)
    with pytest.raises(RuntimeError):
        torch.func.vmap(lambda x: rankwise.assert_close(x, x))(A)


def test_freed_memory_is_refused():
    freed = A.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="memory was freed"):
        rankwise.assert_close(freed, A)


class OperatorSpy(TorchDispatchMode):
    """Notes the largest tensor that an operator fills, and calls `after_copy` whenever a tile has been read."""

    def __init__(self, after_copy=lambda: None):
        super().__init__()
        self.largest = 0
        self.after_copy = after_copy

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.largest = max(self.largest, result.nbytes)
        if func is torch.ops.aten.copy_.default:
            self.after_copy()
        return result


COPIED_BY_TILE = {
    "promoted": (torch.Tensor.bfloat16, torch.Tensor.half),
    "negated": (lambda x: torch._neg_view(-x), torch.clone),
    "quantized": (KINDS["quantized"],) * 2,
    "quantized per channel": (per_channel,) * 2,
}


@pytest.mark.parametrize("kind", COPIED_BY_TILE)
def test_what_cannot_be_read_in_place_is_copied_in_bounded_tiles(kind):
    expected = (torch.arange(3001 * 1001) % 13).float().view(3001, 1001)
    actual = expected.clone()
    actual[-1, -2] += 4
    first, second = COPIED_BY_TILE[kind]
    actual, expected = first(actual), second(expected)
    with OperatorSpy() as spy:
        result = rankwise.compare(actual, expected, check_dtype=False)
    assert (result.mismatched, result.max_abs_index) == (1, (3000, 999))
    assert 0 < spy.largest <= 4 << 20


def compare_while_a_thread_writes(actual, expected, write):
    """The thread writes once, after the first tile of `actual` was read."""
    writer = threading.Thread(target=write)

    def write_once():
        if writer.ident is None:
            writer.start()
            writer.join()

    with OperatorSpy(write_once):
        return rankwise.compare(actual, expected, check_dtype=False)


def test_a_write_that_corrects_the_tensor_during_the_comparison_is_a_race():
    actual, expected = torch.zeros(100), torch.ones(100, dtype=torch.float64)
    result = compare_while_a_thread_writes(actual, expected, lambda: actual.fill_(1))
    assert result.cause == "race" and "Mismatched elements: 0" not in result.message


def test_a_write_that_corrupts_what_was_already_read_does_not_pass():
    actual, expected = torch.ones(100), torch.ones(100, dtype=torch.float64)
    assert compare_while_a_thread_writes(actual, expected, lambda: actual.fill_(2)).cause == "race"


def test_a_write_to_another_view_of_the_same_memory_is_no_race():
    both, expected = torch.ones(2, 100), torch.ones(100, dtype=torch.float64)
    assert compare_while_a_thread_writes(both[0], expected, lambda: both[1].fill_(2))


def test_importing_rankwise_does_not_import_torch():
    program = "import sys, rankwise; assert 'assert_close' in dir(rankwise) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
