"""From an error to the one line that a command prints."""

import errno

from marl_wm_envs.core.errors import MarlWmError, is_out_of_memory
from marl_wm_envs.core.memory import shortage

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explain(error: BaseException) -> str | None:
    """None for a fault in code, whose traceback is needed to mend it."""
    causes = [error, *filter(None, [error.__cause__])]  # a reader may have blamed its file
    if lack := next((cause for cause in causes if is_out_of_memory(cause)), None):
        text = str(shortage(lack))
    elif isinstance(error, OSError) and error.errno in NO_ROOM:
        text = f"cannot write {error.filename or 'the results'}: {error.strerror}. Make room, and run it again"
    elif isinstance(error, MarlWmError | OSError):
        text = str(error)
    else:
        return None
    return " ".join(line.strip() for line in text.splitlines())
