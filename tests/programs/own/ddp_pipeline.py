"""Two pipeline stages, each replicated under DDP over half of the ranks."""

import scaffold
import torch
import torch.nn.functional as F
from networks import WIDTH, make_chain
from pipeline_schedules import RATE, train_whole
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel

MICROBATCHES = 2


def train_replicated_stages(job: scaffold.Job) -> None:
    replicas = job.world // 2
    mesh = init_device_mesh("cpu", (replicas, 2), mesh_dim_names=("data", "stage"))
    replica, index = mesh.get_coordinate()
    module = make_chain()[4 * index : 4 * index + 4]
    if not (job.bug == "last_stage_unwrapped" and index == 1):
        module = DistributedDataParallel(module, process_group=mesh.get_group("data"))
    # Example tensors spare the stage its shape-inference pass, which DDP would take for a training step.
    rows = scaffold.BATCH // (replicas * MICROBATCHES)
    widths = [scaffold.FEATURES, WIDTH, scaffold.TARGETS]
    stage = PipelineStage(
        module,
        index,
        2,
        torch.device("cpu"),
        input_args=torch.zeros(rows, widths[index], requires_grad=index > 0),
        output_args=torch.zeros(rows, widths[index + 1], requires_grad=True),
        group=mesh.get_group("stage"),
    )
    schedule = ScheduleGPipe(stage, MICROBATCHES, loss_fn=F.mse_loss)
    optimizer = torch.optim.SGD(module.parameters(), lr=RATE)
    for x, y in scaffold.global_batches(job.args.seed):
        optimizer.zero_grad()
        if index == 0:
            schedule.step(x.chunk(replicas)[replica])
        else:
            losses = []
            schedule.step(target=y.chunk(replicas)[0 if job.bug == "replica0_targets" else replica], losses=losses)
            loss = torch.stack(losses).mean().detach() / replicas
            torch.distributed.all_reduce(loss, group=mesh.get_group("data"))
            if replica == 0:
                print(f"loss {loss.item():.6f}")
        optimizer.step()


with scaffold.start(scaffold.make_parser(__doc__, ["last_stage_unwrapped", "replica0_targets"])) as job:
    (train_replicated_stages if job.world > 1 else train_whole)(job)
