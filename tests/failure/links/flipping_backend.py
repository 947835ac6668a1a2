"""Registers the backend "flipping": Gloo, with one bit flipped in whatever crosses the link in FLIPPED_LINK ("2,1").

It is a Backend, not a ProcessGroup, so that its calls pass through the c10d operators as a native backend's do. Like
NCCL, it refuses tensors that are not contiguous.
"""

import os

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, ProcessGroupGloo


class FlippingWork(dist.Work):
    def __init__(self, work, crossed):
        super().__init__()
        self.work, self.crossed = work, crossed

    def wait(self, timeout=None):
        work, self.work = self.work, None
        if work is not None:
            work.wait()
            for tensor in self.crossed:
                if tensor.numel():
                    tensor.detach().view(-1).view(torch.uint8)[0] ^= 1
        return True


def require_contiguous(value):
    if isinstance(value, list | tuple):
        for item in value:
            require_contiguous(item)
    elif isinstance(value, torch.Tensor) and not value.is_contiguous():
        raise ValueError("tensors must be contiguous")


class FlippingBackend(Backend):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = ProcessGroupGloo(store, rank, size, timeout)
        sender, receiver = map(int, os.environ.get("FLIPPED_LINK", "-1,-1").split(","))
        self.bad_sender = sender if receiver == rank else None

    def getBackendName(self):
        return "flipping"

    def start(self, name, *arguments, received=None):
        """`received` maps senders to the tensors that get their data."""
        require_contiguous(arguments)
        crossed = [tensor for sender, tensor in (received or {}).items() if sender == self.bad_sender]
        return FlippingWork(getattr(self.gloo, name)(*arguments), crossed)

    def send(self, tensors, receiver, tag):
        return self.start("send", tensors, receiver, tag)

    def recv(self, tensors, sender, tag):
        return self.start("recv", tensors, sender, tag, received={sender: tensors[0]})

    def broadcast(self, tensors, options):
        return self.start("broadcast", tensors, options, received={options.rootRank: tensors[0]})

    def scatter(self, outputs, inputs, options):
        return self.start("scatter", outputs, inputs, options, received={options.rootRank: outputs[0]})

    def gather(self, outputs, inputs, options):
        return self.start("gather", outputs, inputs, options, received=dict(enumerate(outputs[0] if outputs else [])))

    def allgather(self, outputs, inputs, options):
        return self.start("allgather", outputs, inputs, options, received=dict(enumerate(outputs[0])))

    def allreduce(self, tensors, options):
        return self.start("allreduce", tensors, options, received=dict.fromkeys(range(self.size()), tensors[0]))

    def barrier(self, options):
        return self.start("barrier", options)


dist.Backend.register_backend("flipping", FlippingBackend, devices=["cpu"])
