"""An interactive terminal debugger for graph sessions: from a NaN to the line to blame."""

from graphdbg._version import __version__
from graphdbg.analysis.filters import has_inf_or_nan
from graphdbg.compat.wrappers import LocalCLIDebugWrapperSession
from graphdbg.model.errors import GraphdbgError
from graphdbg.session.api import record, wrap
from graphdbg.store.dump import open_dump

has_nan_or_inf = has_inf_or_nan

__all__ = [
    "GraphdbgError",
    "LocalCLIDebugWrapperSession",
    "__version__",
    "has_inf_or_nan",
    "has_nan_or_inf",
    "open_dump",
    "record",
    "wrap",
]
