"""What every engine must do. Each case runs on all ranks of the default group.

Every rank can make every rank's input from a seed, so the expected values need no communication.
"""

import functools
import threading
import time

import old_torch  # noqa: F401
import pytest
import torch
import torch.distributed as dist
from engines import probe

Op = dist.ReduceOp
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
FLOAT8S = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
COMPLEX = [torch.complex64, torch.complex128]
# In elements: within a round's header, reduced whole, reduced in shards, and several slots or pipes long.
SIZES = [0, 1, 1000, 20_011, 300_007]
CASES = []


def case(function):
    CASES.append(function)
    return function


def run_all():
    for function in CASES:
        function(dist.get_rank(), dist.get_world_size())


def sample(seed, shape, dtype=torch.float32):
    """Floats span many sizes, so that another order of summation gives other bits."""
    generator = torch.Generator().manual_seed(seed)
    shape = shape if isinstance(shape, tuple) else (shape,)
    if dtype.is_complex:
        return torch.view_as_complex(sample(seed, (*shape, 2), dtype.to_real()))
    if dtype.is_floating_point:
        scale = torch.exp2(torch.randint(-4, 3, shape, generator=generator))
        return (torch.randn(shape, generator=generator, dtype=torch.float64) * scale).to(dtype)
    return torch.randint(
        0 if dtype is torch.bool else -100, 2 if dtype is torch.bool else 100, shape, generator=generator
    ).to(dtype)


def samples(world, shape, dtype=torch.float32, first=0):
    return [sample(first + rank, shape, dtype) for rank in range(world)]


def tree(leaves, combine=torch.add, finish=lambda root: root):
    dtype = leaves[0].dtype
    wide = (
        torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else torch.int64 if dtype in UNSIGNED else dtype
    )
    level = [leaf.to(wide) for leaf in leaves]
    while len(level) > 1:
        level = [functools.reduce(combine, level[i : i + 2]) for i in range(0, len(level), 2)]
    return finish(level[0]).to(dtype)


def bits(tensor):
    return tensor.resolve_conj().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def same(actual, expected):
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            same(*pair)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.numel() == 0 or torch.equal(bits(actual), bits(expected)), f"{actual}\n{expected}"


def strided(tensor):
    """A copy that is a strided slice, which stock Gloo handles wrongly."""
    buffer = torch.zeros(*tensor.shape[:-1], 2 * tensor.shape[-1] + 1, dtype=tensor.dtype)
    return buffer[..., 1::2].copy_(tensor)


def neighbours(rank, world):
    return (rank + 1) % world, (rank - 1) % world


@case
def sums_follow_the_tree_at_every_size(rank, world):
    for dtype, sizes in (torch.float32, SIZES), (torch.bfloat16, SIZES[:4]):
        for size in sizes:
            inputs = samples(world, size, dtype)
            expected = tree(inputs)
            data = inputs[rank].clone()
            dist.all_reduce(data)
            same(data, expected)

            data = inputs[rank].clone()
            dist.reduce(data, world - 1)
            same(data, expected if rank == world - 1 else inputs[rank])

            parts = list(inputs[rank].tensor_split(world))
            part = torch.empty_like(parts[rank])
            dist.reduce_scatter(part, parts)
            same(part, expected.tensor_split(world)[rank])


@case
def every_reduction_works_on_every_dtype_that_has_it(rank, world):
    def average(root):
        if root.is_complex():
            return torch.view_as_complex(torch.view_as_real(root) / world)
        return root / world if root.is_floating_point() else torch.div(root, world, rounding_mode="trunc")

    ordered = [*FLOATS, *INTEGERS, torch.bool]
    for op, dtypes, *how in [
        (Op.SUM, [*ordered, *FLOAT8S, *UNSIGNED, *COMPLEX], torch.add),
        (Op.AVG, [*FLOATS, *FLOAT8S[:2], *INTEGERS, *COMPLEX], torch.add, average),
        (Op.PRODUCT, ordered, torch.mul),
        (Op.MIN, ordered, torch.minimum),
        (Op.MAX, ordered, torch.maximum),
        (Op.BAND, [torch.int32, torch.bool], torch.bitwise_and),
        (Op.BOR, [torch.uint8, torch.int64], torch.bitwise_or),
        (Op.BXOR, [torch.int16, torch.bool], torch.bitwise_xor),
    ]:
        for dtype in dtypes:
            inputs = samples(world, 77, dtype)
            data = inputs[rank].clone()
            dist.all_reduce(data, op)
            same(data, tree(inputs, *how))


@case
def each_rank_has_its_own_factor_in_a_premultiplied_sum(rank, world):
    for dtype, size in (torch.float32, 20_011), (torch.bfloat16, 5):
        inputs = samples(world, size, dtype)
        expected = tree([each.float() * (0.1 + peer) for peer, each in enumerate(inputs)]).to(dtype)
        for factor in 0.1 + rank, torch.tensor([0.1 + rank]):
            data = inputs[rank].clone()
            dist.all_reduce(data, dist._make_nccl_premul_sum(factor))
            same(data, expected)


@case
def data_of_every_dtype_and_size_is_moved_unchanged(rank, world):
    root = world // 2
    dtypes = [torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.int64, torch.bool, torch.complex64]
    for dtype, size in [*((dtype, 5) for dtype in dtypes), *((torch.float32, size) for size in SIZES)]:
        inputs = samples(world, size, dtype)

        def blanks(dtype=dtype, size=size):
            return [torch.zeros(size, dtype=dtype) for _ in range(world)]

        data = inputs[rank].clone()
        dist.broadcast(data, root)
        same(data, inputs[root])

        dist.all_gather(gathered := blanks(), inputs[rank])
        same(gathered, inputs)

        dist.gather(inputs[rank], gathered := blanks() if rank == root else None, root)
        if rank == root:
            same(gathered, inputs)

        dist.scatter(data, inputs if rank == root else None, root)
        same(data, inputs[rank])

        dist.all_to_all(received := blanks(), inputs[rank:] + inputs[:rank])
        same(received, inputs[rank:] + inputs[:rank])


@case
def uneven_pieces_are_gathered_and_exchanged(rank, world):
    def piece(sender, receiver):
        return sample(sender * world + receiver, ((sender + 2 * receiver) % 3 * 9001, 3))

    gathered = [torch.empty_like(piece(peer, 1)) for peer in range(world)]
    dist.all_gather(gathered, piece(rank, 1))
    same(gathered, [piece(peer, 1) for peer in range(world)])

    given = [piece(rank, peer) for peer in range(world)]
    expected = [piece(peer, rank) for peer in range(world)]
    received = torch.zeros_like(torch.cat(expected))
    dist.all_to_all_single(received, torch.cat(given), [len(each) for each in expected], [len(each) for each in given])
    same(received, torch.cat(expected))


@case
def strided_tensors_count_by_their_indices(rank, world):
    inputs = samples(world, (6, 2 * world))
    data = strided(inputs[rank]) if rank % 2 == 0 else inputs[rank].t().contiguous().t()
    dist.all_reduce(data)
    same(data, tree(inputs))

    dist.broadcast(data := strided(inputs[rank]), 0)
    same(data, inputs[0])

    columns = list(inputs[0].chunk(world, dim=1))
    dist.scatter(part := strided(torch.zeros(6, 2)), columns if rank == 0 else None, 0)
    same(part, columns[rank])

    whole = torch.zeros(6, 2 * world)
    dist.all_gather(list(whole.chunk(world, dim=1)), part)
    same(whole, inputs[0])

    dist.reduce_scatter(part, list(inputs[rank].chunk(world, dim=1)))
    same(part, tree(inputs).chunk(world, dim=1)[rank])

    numbers = sample(0, 3, torch.complex64)
    dist.group.WORLD.broadcast(data := numbers.conj() if rank == 0 else torch.zeros_like(numbers), 0).wait()
    same(data, numbers.conj())


@case
def an_output_may_lie_in_the_input(rank, world):
    inputs = samples(world, (world, 70_001))
    whole = inputs[rank].clone()
    dist.all_gather_single(whole.view(-1), whole[rank])
    same(whole, torch.stack([inputs[peer][peer] for peer in range(world)]))

    for row in rank, 0:
        whole = inputs[rank].clone()
        dist.reduce_scatter_single(whole[row], whole.view(-1))
        same(whole[row], tree(inputs)[rank])

    whole = inputs[rank].clone()
    dist.all_to_all_single(whole, whole)
    same(whole, torch.stack([each[rank] for each in inputs]))


@case
def parameters_and_inference_tensors_are_written_unseen_by_autograd(rank, world):
    inputs = samples(world, (3, 4))
    parameter = torch.nn.Parameter(inputs[rank].t().contiguous().t())
    with torch.inference_mode():
        inferred = strided(inputs[rank])
    for data in parameter, inferred:
        dist.all_reduce(data, async_op=True).get_future().wait()
        same(data.detach(), tree(inputs))


@case
def sparse_tensors_are_summed_by_the_tree(rank, world):
    inputs = [sample(peer, (9, 4)) * (torch.arange(9) % (peer + 2) == 1)[:, None] + 0.0 for peer in range(world)]
    inputs[-1] *= world == 1
    data = inputs[rank].to_sparse(1)
    dist.all_reduce(data)
    assert torch.equal(data.to_dense(), tree(inputs))

    data = torch.tensor([0, 0.5 + 1.5j]).to_sparse()
    dist.group.WORLD.allreduce([data], Op.AVG).wait()
    assert data.to_dense().tolist() == pytest.approx([0, 0.5 + 1.5j])


@case
def coalesced_calls_equal_the_single_ones(rank, world):
    sizes = [3 * world, 0, 5000 * world]
    inputs = [samples(world, size) for size in sizes]
    own = [each[rank] for each in inputs]

    with dist._coalescing_manager():
        for data in (sums := [each.clone() for each in own]):
            dist.all_reduce(data)
    same(sums, [tree(each) for each in inputs])

    with dist._coalescing_manager():
        for whole, data in zip(wholes := [torch.zeros(size * world) for size in sizes], own, strict=True):
            dist.all_gather_single(whole, data)
    same(wholes, [torch.cat(each) for each in inputs])

    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        for part, data in zip(parts := [torch.zeros(size // world) for size in sizes], own, strict=True):
            dist.reduce_scatter_single(part, data)
    manager.wait()
    same(parts, [tree(each).tensor_split(world)[rank] for each in inputs])

    lists = [[torch.zeros(size) for size in sizes] for _ in range(world)]
    dist.group.WORLD.allgather_coalesced(lists, own).wait()
    same(lists, [[each[peer] for each in inputs] for peer in range(world)])


@case
def messages_go_around_a_ring_and_pass_each_other_by_tag(rank, world):
    if world == 1:
        return
    after, before = neighbours(rank, world)
    sends = [dist.isend(strided(sample(rank, size)), after, tag=tag % 3) for tag, size in enumerate(SIZES)]
    for tag in 2, 1, 0, 4, 3:
        dist.recv(data := strided(torch.zeros(SIZES[tag])), before, tag=tag % 3)
        same(data, sample(before, SIZES[tag]))
    for work in sends:
        work.wait()

    data = torch.zeros(1000)
    batch = [dist.P2POp(dist.isend, sample(rank, 1000), after), dist.P2POp(dist.irecv, data, before)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(data, sample(before, 1000))


@case
def a_receive_from_any_source_tells_its_sender(rank, world):
    if rank != 0:
        dist.send(sample(rank, 20_011), 0, tag=9)
        return
    sources = []
    for _ in range(1, world):
        sources.append(dist.recv(data := torch.zeros(20_011), tag=9))
        same(data, sample(sources[-1], 20_011))
    assert sorted(sources) == list(range(1, world))


@case
def calls_return_before_the_peers_come_and_end_with_no_wait(rank, world):
    store = dist.distributed_c10d._get_default_store()
    data = torch.ones(100_000)
    if rank > 0:
        store.wait(["posted"])
    work = dist.all_reduce(data, async_op=True)
    if rank == 0:
        assert world == 1 or not work.is_completed()
        store.set("posted", "")
    # No rank polls or waits for its Work, so only the progress thread can run the call.
    deadline = time.monotonic() + 60
    while data[-1] != world:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    work.wait()
    same(data, torch.full_like(data, world))


@case
def futures_chain_and_a_callback_may_wait_for_another_call(rank, world):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    chained = dist.all_reduce(torch.ones(2), async_op=True).get_future().then(again)
    same(chained.wait(), torch.full((2,), float(world * world)))

    if world > 1:
        after, before = neighbours(rank, world)
        received = dist.irecv(torch.zeros(9), before).get_future()
        dist.isend(sample(rank, 9), after).get_future().wait()
        same(received.wait(), [sample(before, 9)])


@case
def what_a_callback_starts_has_the_same_place_on_every_rank(rank, world):
    def second_half(future):
        time.sleep(0.002 * (rank % 2))
        return dist.all_reduce(future.value()[0] + 0.5, async_op=True).get_future().wait()[0]

    futures = []
    for bucket in range(8):
        first_half = dist.all_reduce(torch.full((4,), float(bucket)), async_op=True)
        futures.append(first_half.get_future().then(second_half))
        time.sleep(0.002 * (rank == 0))
    same(torch.futures.wait_all(futures), [torch.full((4,), (bucket * world + 0.5) * world) for bucket in range(8)])


@case
def many_small_messages_under_way_reach_their_own_tags(rank, world):
    if world == 1:
        return
    after, before = neighbours(rank, world)
    received = torch.zeros(60, 1)
    works = [dist.irecv(row, before, tag=tag) for tag, row in enumerate(received)]
    for tag in range(60):
        dist.send(torch.tensor([float(tag)]), after, tag=tag)
    for work in works:
        work.wait()
    same(received[:, 0], torch.arange(60.0))


@case
def many_calls_under_way_keep_their_order(rank, world):
    data = strided(torch.ones(3, dtype=torch.float64))
    works = [dist.all_reduce(data, async_op=True) for _ in range(12)]
    for work in reversed(works):
        work.wait()
    same(data, torch.full((3,), float(world**12), dtype=torch.float64))


@case
def threads_share_a_group_and_subgroups_run_beside_it(rank, world):
    members = [list(range(0, world, 2)), list(range(world // 2, world))]
    groups = [dist.new_group(each) for each in members]
    outcomes = []

    def reduce_on(group, ranks):
        for _ in range(5):
            data = sample(rank, 5000)
            dist.all_reduce(data, group=group)
            outcomes.append(torch.equal(data, tree([sample(peer, 5000) for peer in ranks])))

    jobs = [(None, range(world))] * 2 + [pair for pair in zip(groups, members, strict=True) if rank in pair[1]]
    threads = [threading.Thread(target=reduce_on, args=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == [True] * 5 * len(jobs)
    for group in groups:
        dist.destroy_process_group(group)


@case
def objects_are_gathered(rank, world):
    dist.all_gather_object(gathered := [None] * world, "x" * rank)
    assert gathered == ["x" * peer for peer in range(world)]


@case
def calls_that_disagree_raise_on_every_rank_and_name_both(rank, world):
    if world == 1:
        return
    last = world - 1
    data = torch.full((8,), 3.0)

    def disagree(different, usual, *texts):
        with pytest.raises(dist.DistBackendError, match="ranks disagree") as caught:
            (different if rank == last else usual)()
        assert all(text in str(caught.value) for text in texts), caught.value
        same(data, torch.full((8,), 3.0))

    usual = functools.partial(dist.all_reduce, data)
    disagree(dist.barrier, usual, f"rank {last} called barrier()", "called all_reduce(float32[8], SUM)")
    disagree(lambda: dist.all_reduce(torch.ones(100_000)), usual, "float32[100000]", "float32[8]")
    disagree(lambda: dist.all_reduce(data.view(torch.int32)), usual, "int32[8]", "float32[8]")
    disagree(lambda: dist.all_reduce(data, Op.MAX), usual, "MAX", "SUM")
    disagree(lambda: dist.broadcast(data, 1), lambda: dist.broadcast(data, 0), "root 1", "root 0")
    disagree(
        lambda: dist.group.WORLD.allreduce_coalesced([data, torch.ones(1)]).wait(),
        lambda: dist.group.WORLD.allreduce_coalesced([data, torch.ones(2)]).wait(),
        "first of 2 tensors",
    )
    disagree(
        lambda: dist.all_to_all_single(torch.zeros(world + 1), data[:world], [2] + [1] * last, [1] * world),
        lambda: dist.all_to_all_single(torch.zeros(world), data[:world]),
        f"rank 0 called all_to_all(float32) with 1 elements for rank {last}; rank {last} called it expecting 2",
    )
    if rank in (0, last):
        disagree(
            lambda: dist.recv(data, 0),
            lambda: dist.send(torch.ones(9), last),
            "rank 0 called send(",
            f"rank {last} called recv(",
        )
    usual()
    same(data, torch.full((8,), 3.0 * world))


@case
def bad_arguments_are_refused_before_anything_is_sent(rank, world):
    group = dist.group.WORLD
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    for call, text in [
        (lambda: dist.all_gather_single(torch.ones(8 * world - 2), torch.ones(8)), f"expected {world} x 8 ="),
        (lambda: dist.all_gather([torch.ones(2)] * (world + 1), torch.ones(2)), "one for each rank"),
        (lambda: dist.all_gather([torch.ones(3)] * world, torch.ones(2)), "has 3 elements"),
        (lambda: dist.reduce_scatter_single(torch.ones(1).double(), torch.ones(world)), "one dtype"),
        (lambda: dist.all_to_all_single(torch.ones(2), torch.ones(2), [5] * world, [5] * world), "add up to"),
        (lambda: dist.all_reduce(torch.ones(1), Op.BAND), "cannot use ReduceOp.BAND with float32"),
        (lambda: dist.all_reduce(torch.ones(1).expand(3)), "share memory"),
        (lambda: dist.all_reduce(freed), "was it freed"),
        (lambda: group.allreduce([torch.ones(1), torch.ones(1)]), "coalesced"),
        (lambda: group.broadcast(torch.ones(1), world), f"the root is {world}"),
        (lambda: group.send([torch.ones(1)], 0, -1), "the tag is -1"),
        (lambda: group.recv([torch.ones(1)], -2, 0), "the peer is -2"),
    ]:
        with pytest.raises(RuntimeError, match=f"on rank {rank} of {world}: .*{text}"):
            call()
    dist.barrier()


@case
def leaves_in_any_equal_shares_sum_as_on_one_rank(rank, world):
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    for share in 1, 2, 3, 5, 6:
        for dtype in torch.float32, torch.bfloat16:
            leaves = samples(share * world, (5, 3), dtype)
            own = [strided(leaf) for leaf in leaves[rank * share : (rank + 1) * share]]
            same(probe().tree_sum(backend, own, False), tree(leaves))
            same(probe().tree_sum(backend, own, True), tree(leaves).tensor_split(world)[rank])
            same(own, leaves[rank * share : (rank + 1) * share])
