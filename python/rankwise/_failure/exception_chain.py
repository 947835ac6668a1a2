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


def _format_frames(frames: list[tuple[FrameType, int]]) -> list[str]:
    return [f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}" for frame, line in frames[:MOST_FRAMES]]


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _callers(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    frames = []
    while frame is not None:
        frames.append((frame, frame.f_lineno))
        frame = frame.f_back
    return frames


def stack_at(frame: FrameType | None) -> list[str]:
    """The stack from `frame` outwards, as "file:line in function"."""
    return _format_frames(_callers(frame))


def stack_of(error: BaseException) -> list[str]:
    """Where `error` was raised. Its traceback ends at the frame that handles it, so that frame's callers are added."""
    frames = [(entry.tb_frame, entry.tb_lineno) for entry in _entries(error.__traceback__)]
    return _format_frames(frames[::-1] + (_callers(frames[0][0].f_back) if frames else []))


def _text_of(error: BaseException) -> str:
    kind = type(error)
    name = (
        kind.__qualname__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__qualname__}"
    )
    try:
        message = str(error).expandtabs(2)
    except Exception:
        message = "<exception str() failed>"
    # A message that holds another process's traceback has the important part at the end.
    if len(message) > MOST_CHARACTERS:
        message = f"{message[: MOST_CHARACTERS // 8]} ...\n{message[-MOST_CHARACTERS * 7 // 8 :]}"
    return f"{name}: {message}" if message else name


def _handling_of(error: BaseException, successor: BaseException | None) -> str:
    """Tell from the source what the code that is handling `error` means to do with it.

    "cleanup" is a finally block or a context manager, "passed" an except clause that raises or exits, and "caught" any
    other. Without the source it is "caught", which blames no rank.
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
    handling = _handling_of(error, None) if in_flight else "surfaced"
    for _ in range(MOST_LINKS):
        if handling == "surfaced" or (isinstance(error, Exception) and not isinstance(error, StopIteration)):
            links.append({"text": _text_of(error), "stack": stack_of(error), "fate": handling})
        # `from None` hides the context from a traceback, but the context may be a lost peer, so it is still followed.
        earlier = error.__context__ if error.__cause__ is None else error.__cause__
        if earlier is None:
            break
        handling = "wrapped" if error.__suppress_context__ else _handling_of(earlier, error)
        error = earlier
    return links
