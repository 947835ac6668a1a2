"""Note the integer options that argparse has left at their defaults. One of them may be the batch size."""

import argparse
from typing import Any

from rankwise._record.patching import replaces

# Each as it would be given: --batch-size=4.
defaults: set[str] = set()


def install() -> None:
    parse = argparse.ArgumentParser.parse_known_args

    @replaces(argparse.ArgumentParser, "parse_known_args")
    def noted(self: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        values, rest = parse(self, *args, **kwargs)
        for action in self._actions:
            value = getattr(values, action.dest, None)
            if type(value) is int and value == action.default and action.nargs is None:
                defaults.update(f"{name}={value}" for name in action.option_strings if name.startswith("--"))
        return values, rest
