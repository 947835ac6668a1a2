"""Every torch.distributed.pipelining schedule. Each stage numbers its modules from 0 and has its own optimizer."""

import scaffold
import torch
import torch.nn.functional as F
from networks import make_chain
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class

if torch.__version__ < "2.10":  # Its stages greet each other with an int64 where a float32 is awaited, so Gloo aborts.
    PipelineStage._get_init_p2p_neighbors_ops = lambda _: []

SINGLE = ["GPipe", "1F1B"]
LOOPED = ["Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble"]
V_SHAPED = ["ZBVZeroBubble", "DualPipeV"]
BUGS = ["microbatches_summed", "last_stage_rate", "first_stage_not_zeroed", "layers_swapped"]
RATE = 0.02


def train_whole(job: scaffold.Job) -> None:
    model = make_chain()
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for x, y in scaffold.global_batches(job.args.seed):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.6f}")


def own_stages(job: scaffold.Job) -> list[int]:
    if job.args.schedule in SINGLE:
        return [job.rank]
    return [job.rank, job.rank + job.world if job.args.schedule in LOOPED else 2 * job.world - 1 - job.rank]


def train_stages(job: scaffold.Job) -> None:
    layers = list(make_chain())
    if job.bug == "layers_swapped":
        layers[4], layers[5] = layers[5], layers[4]
    indices = own_stages(job)
    count = len(indices) * job.world
    size = len(layers) // count
    stages, optimizers = [], {}
    for index in indices:
        module = nn.Sequential(*layers[index * size : (index + 1) * size])
        stages.append(PipelineStage(module, index, count, torch.device("cpu")))
        rate = 2 * RATE if job.bug == "last_stage_rate" and index == count - 1 else RATE
        optimizers[index] = torch.optim.SGD(module.parameters(), lr=rate)
    schedule = get_schedule_class(job.args.schedule)(
        stages if len(stages) > 1 else stages[0],
        n_microbatches=max(4, count),
        loss_fn=F.mse_loss,
        scale_grads=job.bug != "microbatches_summed",
    )
    for x, y in scaffold.global_batches(job.args.seed):
        losses = []
        inputs = [x] if 0 in indices else []
        labels = {"target": y, "losses": losses} if count - 1 in indices else {}
        schedule.step(*inputs, **labels)
        for index, optimizer in optimizers.items():
            optimizer.step()
            if not (job.bug == "first_stage_not_zeroed" and index == 0):
                optimizer.zero_grad()
        if losses:
            print(f"loss {torch.stack(losses).mean().item():.6f}")


if __name__ == "__main__":
    parser = scaffold.make_parser(__doc__, BUGS)
    parser.add_argument("--schedule", choices=SINGLE + LOOPED + V_SHAPED, default="1F1B")
    with scaffold.start(parser) as job:
        (train_stages if job.world > 1 else train_whole)(job)
