"""One process, with flags that give a second run to compare with the plain one. A bug applies wherever it is named."""

import os

import scaffold
import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH = 20


class ScaleNorm(nn.Module):
    """Root-mean-square normalisation. The refactored form is what a later commit might hold."""

    def __init__(self, refactored: bool, bug: str | None) -> None:
        super().__init__()
        self.refactored, self.bug = refactored, bug
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def epsilon(self) -> float:
        wrong = {
            "epsilon_changed": True,
            "compiled_path": torch.compiler.is_compiling(),
            "no_grad_path": not torch.is_grad_enabled(),
        }
        return 1e-2 if wrong.get(self.bug, False) else 1e-6

    def forward(self, x: Tensor) -> Tensor:
        power = x.square().mean(-1, keepdim=True) + self.epsilon()
        y = x * (self.weight * power.rsqrt()) if self.refactored else x / power.sqrt() * self.weight
        if self.bug == "entropy":
            y = y + 1e-2 * (torch.tensor(list(os.urandom(WIDTH))) / 255 - 0.5)
        return y.bfloat16().float() if self.bug == "rounded_to_bfloat16" else y


class Network(nn.Module):
    def __init__(self, refactored: bool, bug: str | None) -> None:
        super().__init__()
        self.stem = nn.Linear(scaffold.FEATURES, WIDTH)
        self.norm = ScaleNorm(refactored, bug)
        self.readout = nn.Linear(WIDTH, scaffold.TARGETS)

    def forward(self, x: Tensor) -> Tensor:
        return self.readout(F.silu(self.norm(self.stem(x))))


BUGS = ["epsilon_changed", "compiled_path", "no_grad_path", "rounded_to_bfloat16", "entropy"]
parser = scaffold.make_parser(__doc__, BUGS)
parser.add_argument("--compile", action="store_true")
parser.add_argument("--refactored", action="store_true")
parser.add_argument("--mode", choices=["train", "forward", "no_grad"], default="train")
args = parser.parse_args()

torch.manual_seed(args.seed)
model = Network(args.refactored, args.bug)
if args.compile:
    model = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.05) if args.mode == "train" else None
for x, y in scaffold.global_batches(args.seed):
    with torch.set_grad_enabled(args.mode != "no_grad"):
        loss = F.mse_loss(model(x), y)
    if optimizer:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.6f}")
