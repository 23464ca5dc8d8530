"""tfdbg's session wrappers."""

from typing import Any

from graphdbg.backends.stand_in import leave_open
from graphdbg.session.api import wrap


def LocalCLIDebugWrapperSession(
    sess: Any,
    dump_root: str | None = None,
    ui_type: str = "curses",
    thread_name_filter: str | None = None,
) -> Any:
    wrapper = wrap(
        sess,
        dump_root=dump_root or None,
        ui={"curses": "screen", "readline": "line"}[ui_type],
        thread_name_filter=thread_name_filter,
    )
    leave_open(wrapper)
    return wrapper
