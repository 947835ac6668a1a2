"""Describe an exception, and the chain behind it, for the evidence."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType, TracebackType

MOST_FRAMES = 48
MOST_LINKS = 8
MOST_CHARACTERS = 4000


def _shown(places: list[tuple[FrameType, int]]) -> list[str]:
    return [f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}" for frame, line in places[:MOST_FRAMES]]


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _callers(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    places = []
    while frame is not None:
        places.append((frame, frame.f_lineno))
        frame = frame.f_back
    return places


def stack_at(frame: FrameType | None) -> list[str]:
    """Innermost first, as "file:line in function"."""
    return _shown(_callers(frame))


def stack_of(error: BaseException) -> list[str]:
    """Where it was raised. The traceback of an exception in flight ends where it is handled, so the rest is added."""
    places = [(entry.tb_frame, entry.tb_lineno) for entry in _entries(error.__traceback__)]
    return _shown(places[::-1] + (_callers(places[0][0].f_back) if places else []))


def _text_of(error: BaseException) -> str:
    kind = type(error)
    name = (
        kind.__qualname__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__qualname__}"
    )
    try:
        message = str(error)
    except Exception:
        message = "<exception str() failed>"
    # A message that holds another process's traceback has its point at the end.
    if len(message) > MOST_CHARACTERS:
        message = f"{message[: MOST_CHARACTERS // 8]} ...\n{message[-MOST_CHARACTERS * 7 // 8 :]}"
    return f"{name}: {message}" if message else name


def _fate(error: BaseException, successor: BaseException | None) -> str:
    """What the code that holds `error` means to do with it.

    "cleanup" is a finally block or a context manager, "passed" an except clause that raises or exits, and "caught" any
    other. Without the source it is "caught", which accuses nobody.
    """
    if error.__traceback__ is None:
        return "caught"
    frame = error.__traceback__.tb_frame
    later = _entries(successor.__traceback__ if successor else None)
    line = next((entry.tb_lineno for entry in later if entry.tb_frame is frame), frame.f_lineno)
    try:
        import ast

        if not os.path.isfile(frame.f_code.co_filename):
            return "caught"
        with open(frame.f_code.co_filename, "rb") as source:
            tree = ast.parse(source.read())
    except Exception:
        return "caught"

    def holds(statements: list[ast.stmt], number: int) -> bool:
        return any(statement.lineno <= number <= (statement.end_lineno or 0) for statement in statements)

    def leaves(node: ast.AST) -> bool:
        name = getattr(node, "attr", None) or getattr(node, "id", None)
        return isinstance(node, ast.Raise) or name in ("exit", "_exit", "quit", "abort", "Abort")

    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and holds(node.body, error.__traceback__.tb_lineno):
            for clause in node.handlers:
                if holds(clause.body, line):
                    return "passed" if any(map(leaves, ast.walk(clause))) else "caught"
    return "cleanup"


def chain_of(error: BaseException, in_flight: bool = False) -> list[dict[str, object]]:
    """From `error` back to the exception that began it. Control flow, such as GeneratorExit, is left out."""
    links: list[dict[str, object]] = []
    fate = _fate(error, None) if in_flight else "surfaced"
    for _ in range(MOST_LINKS):
        if fate == "surfaced" or (isinstance(error, Exception) and not isinstance(error, StopIteration)):
            links.append({"text": _text_of(error), "stack": stack_of(error), "fate": fate})
        # `from None` hides a lost peer from the reader, and it is a lost peer all the same.
        earlier = error.__context__ if error.__cause__ is None else error.__cause__
        if earlier is None:
            break
        fate = "wrapped" if error.__suppress_context__ else _fate(earlier, error)
        error = earlier
    return links
