"""A one-dimensional convolutional classifier."""

from torch import Tensor, nn

CHANNELS, CLASSES = 2, 5


class SignalClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv1d(CHANNELS, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv1d(8, 6, 3))
        self.classify = nn.Linear(6, CLASSES)

    def forward(self, signal: Tensor) -> Tensor:
        return self.classify(self.features(signal).mean(-1))
