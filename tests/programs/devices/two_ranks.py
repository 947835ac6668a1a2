"""What two ranks may say about CUDA and NCCL. Each function asserts one behaviour; the test calls them in order."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Shard, randn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

RANK = int(os.environ["RANK"])


def groups_have_the_backend_that_was_asked_for():
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl", f"file://{os.getcwd()}/store", rank=RANK, world_size=2, device_id=RANK)
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    groups = [None, dist.new_group(), dist.new_group(backend="nccl", pg_options=options)]
    groups += [dist.new_group(backend="cuda:nccl,cpu:gloo"), dist.new_group(backend="gloo")]
    assert [dist.get_backend(group) for group in groups] == ["nccl", "nccl", "nccl", "cuda:nccl,cpu:gloo", "gloo"]
    assert dist.is_nccl_available() and torch.cuda.device_count() == 2
    assert dist.get_process_group_ranks(dist.split_group(split_ranks=[[0], [1]])) == [RANK]
    assert dist.new_subgroups()[0].size() == 2
    dist.barrier(device_ids=[RANK])
    dist.broadcast_object_list(objects := [RANK], 1, device=torch.device("cuda", RANK))
    assert objects == [1]


def own(*shape):
    return torch.full(shape, RANK + 1.0, device="cuda")


def reductions_average_and_multiply():
    for op, expected in (dist.ReduceOp.AVG, 1.5), (dist._make_nccl_premul_sum(0.25), 0.75):
        dist.all_reduce(everywhere := own(1), op, async_op=True).wait()
        dist.reduce(at_root := own(1), 0, op)
        dist.reduce_scatter_tensor(part := own(1), whole := own(2), op)
        dist.reduce_scatter(listed := own(1), [own(1), own(1)], op)
        assert everywhere == part == listed == expected and torch.equal(whole, own(2))
        assert at_root == (own(1) if RANK else expected)


def collectives_take_the_shapes_that_nccl_takes():
    dist.all_gather_into_tensor(stacked := own(2, 3), own(3))
    assert stacked.tolist() == [[1] * 3, [2] * 3]
    dist.reduce_scatter_tensor(row := own(3), stacked)
    assert torch.equal(row, 2 * own(3))
    dist.all_gather(gathered := [own(1), own(2)], own(RANK + 1))
    dist.all_to_all(exchanged := [own(1), own(2)], [own(RANK + 1), own(RANK + 1)])
    assert [part.tolist() for part in gathered] == [part.tolist() for part in exchanged] == [[1], [2, 2]]


def a_rank_sends_to_itself_and_waits_twice():
    for peer in RANK, 1 - RANK:
        works = dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, own(1), peer), dist.P2POp(dist.irecv, x := 0 * own(1), peer)]
        )
        for work in works + works:
            work.wait()
        assert x == peer + 1


def model_and_batch():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), torch.randn(4, 4)


def wrappers_give_one_processs_gradients():
    reference, x = model_and_batch()
    models = [copy.deepcopy(reference).to(RANK) for _ in range(4)]
    reference(x).square().mean().backward()
    ddp = DistributedDataParallel(models[0], [RANK], RANK)
    fsdp = FullyShardedDataParallel(models[1], device_id=RANK, use_orig_params=True, sync_module_states=True)
    fully_shard(models[2])
    fully_shard(models[3], mesh=DeviceMesh("cuda", [0, 1])).set_gradient_divide_factor(4)
    for model in ddp, fsdp, *models[2:]:
        model(x.chunk(2)[RANK].cuda()).square().mean().backward()
    with FullyShardedDataParallel.summon_full_params(fsdp, with_grads=True):
        found = [model[0].weight.grad.clone() for model in models[:2]]
    for gradient in *found, models[2][0].weight.grad.full_tensor(), 2 * models[3][0].weight.grad.full_tensor():
        assert_close(gradient, reference[0].weight.grad)


def fsdp_gathers_each_moment_of_adam_to_the_host():
    reference, x = model_and_batch()
    fsdp = FullyShardedDataParallel(copy.deepcopy(reference), device_id=RANK, use_orig_params=True)
    optimizers = [torch.optim.Adam(model.parameters()) for model in (reference, fsdp)]
    for model, optimizer in zip((reference, fsdp), optimizers, strict=True):
        model(x).square().mean().backward()
        optimizer.step()
    gathered = FullyShardedDataParallel.optim_state_dict(fsdp, optimizers[1])
    assert_close(gathered["state"]["0.weight"], optimizers[0].state[reference[0].weight])


def ddp_compresses_to_bfloat16():
    model = DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[RANK])
    model.register_comm_hook(None, bf16_compress_hook)
    model(own(1)).backward()
    assert model.module.weight.grad == 1.5


def shards_that_are_initialised_in_place_differ():
    layer = fully_shard(nn.Linear(4, 4, device="meta"), mesh=init_device_mesh("cuda", (2,))).to_empty(device="cuda")
    torch.manual_seed(0)
    layer.reset_parameters()
    assert torch.equal(layer.weight.full_tensor(), model_and_batch()[0][0].weight)
    assert randn(4, device_mesh=layer.weight.device_mesh, placements=[Shard(0)]).full_tensor().unique().numel() == 4


def a_pipeline_gives_one_processs_output():
    model, x = model_and_batch()
    schedule = ScheduleGPipe(PipelineStage(model[RANK], RANK, 2, torch.device("cuda", RANK)), 2)
    if RANK == 0:
        schedule.step(x)
    else:
        assert_close(schedule.step(), model(x))


def sync_batch_norm_equals_batch_norm_on_the_joined_batch():
    for options in {}, {"momentum": None}, {"affine": False, "track_running_stats": False}:
        torch.manual_seed(0)
        reference = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3, **options))
        model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference)), [RANK])
        x, weights, rows = torch.randn(5, 2, 2, 2), torch.randn(5, 3, 2, 2), slice(2, 5) if RANK else slice(2)
        expected, actual = reference(x), model(x[rows])
        (expected * weights).sum().backward()
        (2 * actual * weights[rows]).sum().backward()
        assert_close(actual, expected[rows])
        assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
        assert_close(model.module.state_dict(), reference.state_dict())


CASES = [
    groups_have_the_backend_that_was_asked_for,
    reductions_average_and_multiply,
    collectives_take_the_shapes_that_nccl_takes,
    a_rank_sends_to_itself_and_waits_twice,
    wrappers_give_one_processs_gradients,
    fsdp_gathers_each_moment_of_adam_to_the_host,
    ddp_compresses_to_bfloat16,
    shards_that_are_initialised_in_place_differ,
    a_pipeline_gives_one_processs_output,
    sync_batch_norm_equals_batch_norm_on_the_joined_batch,
]
