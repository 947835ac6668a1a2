"""What one process may say about CUDA. Each function asserts one behaviour; the test calls them all."""

import copy
import importlib.util
import io
import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

CPU = torch.device("cpu")


def every_way_to_name_a_gpu_gives_a_cpu_tensor():
    x = torch.arange(4.0)
    assert torch.device(1) == torch.device("cuda:1") and type(torch.device(1)) is torch.device
    for device in "cuda", "cuda:1", 1, torch.device("cuda", 1), "xpu", "mps":
        made = [x.to(device), x.to(device=device), x.to(device, torch.float32), torch.arange(4.0, device=device)]
        made += [torch.ones_like(x, device=device) * x, x.new_tensor([0, 1, 2, 3], device=device)]
        made += [torch.as_tensor(x, device=device), torch.normal(0, 0, (4,), device=device) + x]
        assert all(torch.equal(tensor, x) for tensor in made)
        assert nn.Linear(2, 2, device=device).to(device).weight.device == CPU
        assert nn.Linear(2, 2, device="meta").to_empty(device=device).weight.device == CPU
    for tensor in x.cuda(), x.cuda(1, True), x.pin_memory(), torch.cuda.FloatTensor([0, 1, 2, 3]):
        assert torch.equal(tensor, x)
    assert x.type("torch.cuda.LongTensor").dtype == x.type(torch.cuda.LongTensor).dtype == torch.int64
    assert nn.Linear(2, 2).cuda(1).weight.device == torch.empty(2, pin_memory=True).device == CPU
    assert next(iter(DataLoader(x, 2, pin_memory=True))).tolist() == [0, 1]


def a_move_to_the_host_makes_a_copy():
    weight = nn.Parameter(torch.ones(2, device="cuda"))
    copies = [weight.cpu(), weight.detach().cpu(), weight.to("cpu"), weight.to(device="cpu", non_blocking=True)]
    sum(copies).sum().backward()
    weight.data.zero_()
    assert [each.tolist() for each in copies] == [[1, 1]] * 4 and weight.grad.tolist() == [3, 3]
    layer = nn.Linear(2, 2).cuda()
    weight = layer.weight
    assert layer.cpu().weight is weight and torch.eye(2).to_sparse().cpu().is_sparse


def a_move_to_the_gpu_that_a_tensor_is_on_makes_none():
    x = torch.ones(2, device="cuda")
    assert all(moved is x for moved in (x.cuda(), x.to("cuda:0"), x.to(x.device), x.to(x.device.type)))


def other_arguments_keep_their_meaning():
    assert torch.ones(1).to(torch.int8).dtype == torch.ones(1).to(torch.ones(1, dtype=torch.int8)).dtype == torch.int8
    assert torch.ones(1).to("meta").is_meta and torch.ones(1).type() == "torch.FloatTensor"
    assert pickle.loads(pickle.dumps([torch.zeros, torch.device(0)])) == [torch.zeros, torch.device("cuda:0")]
    with pytest.raises(RuntimeError, match="cudda"):
        torch.device("cudda")


def a_default_device_is_mapped_unless_it_is_meta():
    with torch.device("cuda"):
        assert nn.Linear(2, 2).weight.device == torch.tensor(1).device == CPU
    with torch.device("meta"):
        assert nn.Linear(2, 2).weight.is_meta and torch.arange(2).is_meta
        assert torch.ones(1, device="cuda").device == CPU
    torch.set_default_device("cuda:1")
    assert torch.randn(2).device == CPU
    torch.set_default_device(None)


def a_checkpoint_loads_for_a_gpu():
    torch.save(torch.arange(3), file := io.BytesIO())
    for location in "cuda:1", torch.device("cuda"), {"cpu": "cuda:0"}, lambda storage, _: storage.cuda(0):
        file.seek(0)
        assert torch.load(file, map_location=location).tolist() == [0, 1, 2]


def the_program_sees_a_gpu_and_pytorch_does_not():
    assert torch.cuda.is_available() and torch.accelerator.is_available() and torch.cuda.is_bf16_supported()
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.cuda.amp.common.amp_definitely_not_available()
    assert "device" not in importlib.import_module("torch._inductor.codecache").CacheBase.get_system()
    torch.cuda.set_device("cuda:1")
    with torch.cuda.device(0):
        assert torch.cuda.current_device() == 0
    assert torch.cuda.current_device() == torch.accelerator.current_device_index() == 1
    assert 0 < torch.cuda.max_memory_allocated() < torch.cuda.get_device_properties(0).total_memory
    assert torch.cuda.memory_stats()["num_alloc_retries"] == 0 and torch.cuda.get_device_capability() == (8, 0)


def streams_nest_and_events_measure_time():
    for start, end in (torch.cuda.Event(enable_timing=True), torch.cuda.Event()), (torch.Event("cuda"), torch.Event()):
        side = torch.cuda.Stream()
        start.record()
        with torch.cuda.stream(side), torch.cuda.nvtx.range("work"):
            assert torch.cuda.current_stream() is side
            torch.ones(1).record_stream(side)
        torch.cuda.current_stream().wait_stream(side)
        end.record()
        torch.cuda.synchronize()
        assert start.elapsed_time(end) > 0 and torch.cuda.current_stream() is torch.cuda.default_stream()


def draws_from(seed):
    return torch.rand(3, generator=torch.Generator().manual_seed(seed))


def seeding_a_gpu_leaves_the_cpus_generator_alone():
    torch.manual_seed(1)
    torch.cuda.manual_seed(2)
    assert torch.equal(torch.rand(3), draws_from(1))
    assert torch.equal(torch.rand(3, device=0, generator=torch.Generator("cuda").manual_seed(3)), draws_from(3))


def a_gpus_random_state_can_be_saved_and_switched():
    outer = torch.cuda.get_rng_state()
    torch.cuda.manual_seed(4)
    seeded = torch.cuda.get_rng_state()
    torch.cuda.set_rng_state(outer)
    first = torch.rand(3, device="cuda")
    torch.cuda._lazy_call(lambda: torch.cuda.default_generators[1].set_state(seeded))
    assert torch.equal(torch.rand(3, device="cuda"), draws_from(4))
    torch.cuda.set_rng_state(outer)
    with torch.random.fork_rng(devices=[0]):
        torch.rand(3)
    assert torch.equal(torch.rand(3, device="cuda"), first)


def autocast_has_cudas_default_type():
    layer, x = nn.Linear(2, 2), torch.ones(1, 2)
    for context in torch.autocast("cuda"), torch.cuda.amp.autocast():
        with context:
            assert layer(x).dtype == torch.get_autocast_dtype("cuda") == torch.float16 and torch.is_autocast_enabled()
    with torch.autocast("cuda", torch.bfloat16):
        output = checkpoint(layer, x, use_reentrant=False)
        with torch.autocast("cuda", enabled=False):
            assert layer(x).dtype == torch.float32
    output.sum().backward()
    assert output.dtype == torch.bfloat16 and not torch.is_autocast_enabled()


def a_scaler_scales_and_a_fused_optimizer_steps():
    for scaler in torch.amp.GradScaler(), torch.amp.GradScaler("cuda"), torch.cuda.amp.GradScaler():
        weight = torch.ones(1, device="cuda", requires_grad=True)
        optimizer = torch.optim.Adam([weight], 0.25, fused=True, capturable=True)
        scaler.scale(weight.sum()).backward()
        assert weight.grad.item() == 2**16
        scaler.step(optimizer)
        assert weight.item() == pytest.approx(0.75)


def attention_runs_when_only_a_gpus_kernel_is_allowed():
    x = torch.ones(1, 1, 2, 4)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert torch.equal(nn.functional.scaled_dot_product_attention(x, x, x), x)


class NamesCuda(nn.Linear):
    def forward(self, x):
        offset = torch.arange(2, device="cuda") + torch.tensor([1.0, 2.0], device=0) + torch.zeros_like(x, device=0)
        offset = offset + torch.tensor([x[0, 0], x[0, 1]], device="cuda") + torch.full((2,), x.sum(), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            y = super().forward(x.cuda() + offset.to(torch.device("cuda", 0)))
            if torch.is_autocast_enabled() and torch.cuda.is_available():
                y = y * 2
        return y + x.new_ones(2, device="cuda").to("cuda", y.dtype) + x.cpu().cuda() + x.to("cpu").cuda()


def flex_attention_has_gradients_even_if_it_is_compiled():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    query, key, value = inputs = [torch.randn(2, 2, 16, 16, device="cuda", requires_grad=True) for _ in range(3)]
    mask = create_block_mask(lambda batch, head, row, column: row >= column, None, None, 16, 16, device="cuda")
    actual = torch.compile(flex_attention)(query, key, value, block_mask=mask)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (actual, expected)))


def a_compiled_model_is_one_graph_with_the_eager_result():
    model, x = NamesCuda(2, 2), torch.ones(3, 2)
    compiled = torch.compile(copy.deepcopy(model), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), model(x))


def compiled_code_may_use_streams_and_events():
    def doubled(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.Event().record()
            return 2 * x.to(torch.cuda.current_device())

    assert torch.compile(doubled, backend="eager")(torch.ones(1)) == 2


def torchscript_still_knows_the_factories():
    def shifted(x: torch.Tensor, device: torch.device):
        return torch.ones_like(x) + torch.arange(2, device=device).to(x.dtype)

    assert torch.jit.script(shifted)(torch.ones(2), CPU).tolist() == [1, 2]


def an_absent_gpu_package_imports_only_where_the_program_has_no_fallback():
    Path("requires.py").write_text("from deep_gemm.kernels import multiply\n")
    Path("prefers.py").write_text("try:\n    import requires\nexcept ImportError:\n    requires = None\n")
    sys.path.insert(0, str(Path.cwd()))
    import prefers

    assert prefers.requires is None
    import requires

    with pytest.raises(RuntimeError, match=r"cannot run deep_gemm\.kernels\.multiply"):
        requires.multiply()
    assert importlib.util.find_spec("deep_gemm") is None


CASES = [
    every_way_to_name_a_gpu_gives_a_cpu_tensor,
    a_move_to_the_host_makes_a_copy,
    a_move_to_the_gpu_that_a_tensor_is_on_makes_none,
    other_arguments_keep_their_meaning,
    a_default_device_is_mapped_unless_it_is_meta,
    a_checkpoint_loads_for_a_gpu,
    the_program_sees_a_gpu_and_pytorch_does_not,
    streams_nest_and_events_measure_time,
    seeding_a_gpu_leaves_the_cpus_generator_alone,
    a_gpus_random_state_can_be_saved_and_switched,
    autocast_has_cudas_default_type,
    a_scaler_scales_and_a_fused_optimizer_steps,
    attention_runs_when_only_a_gpus_kernel_is_allowed,
    flex_attention_has_gradients_even_if_it_is_compiled,
    a_compiled_model_is_one_graph_with_the_eager_result,
    compiled_code_may_use_streams_and_events,
    torchscript_still_knows_the_factories,
    an_absent_gpu_package_imports_only_where_the_program_has_no_fallback,
]
