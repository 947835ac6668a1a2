from types import ModuleType
from typing import Final

class Settings:
    device: Final[str]
    steps: Final[int]
    traced_step: Final[int]
    def __init__(self, text: str, /) -> None: ...

def judge(settings: str, places: ModuleType, /) -> None: ...
def flush() -> None: ...
