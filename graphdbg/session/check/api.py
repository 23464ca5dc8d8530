"""`graphdbg.check`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from graphdbg.analysis.checks.inspection import Ignore, Result
from graphdbg.session.check.observer import CheckingGuard
from graphdbg.session.options import Options
from graphdbg.session.process.attachment import Attachment
from graphdbg.system.notices import notify
from graphdbg.text.findings import summary_lines
from graphdbg.text.page import plain


@contextmanager
def check(*, ignore: Iterable[str] = ()) -> Iterator[Result]:
    """Looks for the training bugs that make no NaN, in all that a `with` block runs.

    Afterwards the result has `findings`, `checked` and `unchecked`. Each of `ignore` is `KIND` or
    `KIND:REGEX`, and accepts such findings. A NaN raises NumericsError, as under `guard`.
    """
    ignores = list(map(Ignore.parse, [ignore] if isinstance(ignore, str) else ignore))
    checker = CheckingGuard(Options(guard=True), ignores)
    with Attachment(checker):
        yield checker.result
    sum_up(checker.result)


def sum_up(result: Result) -> None:
    notify("\n".join(map(plain, summary_lines(result))))
