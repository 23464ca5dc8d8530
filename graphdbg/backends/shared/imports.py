"""Acts on a module right after the program has imported it. wrapt's hooks cannot be undone."""

import importlib.util
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from graphdbg.model.errors import GraphdbgError, describe


def when_imported(name: str, action: Callable[[], None]) -> Callable[[], None]:
    """Calls `action` once the program has imported the module. Returns a function to cancel that.

    Importing it here would be too soon, since a script may set up its environment first.
    """
    finder = _Finder(name, action)
    if sys.modules.get(name):
        action()
    else:
        sys.meta_path.insert(0, finder)
    return finder.cancel


class _Finder:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action
        self._searching = False

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)  # another finder may have wrapped it too
            execute(module)
            if self in sys.meta_path:
                self.cancel()
                self._act()

        loader.exec_module = execute_then_act
        return spec

    def _act(self) -> None:
        """A failure of ours must not fail the program's import."""
        try:
            self._action()
        except GraphdbgError:  # a refusal, which says what to do
            raise
        except Exception as error:
            message = f"graphdbg: {self._name} may go unchecked ({describe(error)})."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
