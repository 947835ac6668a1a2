"""Small regression networks for the data in `scaffold`."""

import torch.nn.functional as F
from scaffold import FEATURES, TARGETS
from torch import Tensor, nn

WIDTH = 24


class ResidualLayer(nn.Module):
    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.expand = nn.Linear(WIDTH, 2 * WIDTH)
        self.drop = nn.Dropout(dropout)
        self.contract = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.contract(self.drop(F.gelu(self.expand(self.norm(x)))))


class Regressor(nn.Module):
    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.stem = nn.Linear(FEATURES, WIDTH)
        self.layers = nn.ModuleList(ResidualLayer(dropout) for _ in range(2))
        self.readout = nn.Linear(WIDTH, TARGETS)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x)
        return self.readout(x)


def make_chain() -> nn.Sequential:
    """Eight modules in a row, all with parameters, to be cut into pipeline stages."""
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), *(ResidualLayer() for _ in range(6)), nn.Linear(WIDTH, TARGETS))
