"""What the `rankwise` command asks of this process. `RecordSettings` in src/check is the other end."""

import json
import os
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Settings:
    out: str
    steps: int
    noise_seed: int
    noise_units: int
    norm_error: float | None
    baseline: str | None
    neighbours: list[str]
    include: list[str]
    exclude: list[str]
    threads: int
    keep_dropout: bool
    same_seed: bool
    synchronous: bool
    loss_factor: float
    loss_scale: float
    spawns: bool
    eager: bool
    scouting: bool
    looks_ahead: bool
    never_trains: bool
    unclipped_round: int
    replay_file: str | None
    replay: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def from_environment() -> "Settings":
        fields = json.loads(os.environ["RANKWISE_RECORD"])
        if fields["replay_file"]:
            with open(fields["replay_file"], encoding="utf-8") as file:
                fields["replay"] = json.load(file)
        return Settings(**fields)
