from types import ModuleType
from typing import Final

class Settings:
    steps: Final[int]
    traced_step: Final[int]
    def __init__(self, text: str, /) -> None: ...

def judge(settings: str, places: ModuleType, /) -> None: ...
def flush() -> None: ...
