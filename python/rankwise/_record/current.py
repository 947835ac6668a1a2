"""The session of this process. It is None until recording begins, and in a child that os.fork made."""

from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from rankwise._record.session import Session

session: "Session | None" = None


def live(called: nn.Module | None = None) -> "Session | None":
    """The session, if it records what the calling code does."""
    if session is None or session.is_live:
        return session
    if called is not None:
        session.note_unseen_call(called)
    return None
