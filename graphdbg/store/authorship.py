"""Tells a run that this user wrote on this machine from one that may be someone else's.

A file's owner does not tell, since whoever unpacks a dump owns the copy.
"""

import hmac
import os
import platform
from functools import cache
from pathlib import Path
from typing import Any

_MACHINE_ID = Path("/etc/machine-id")
_USER = os.getuid() if os.name == "posix" else 0
_foreign_sessions = {""}  # tfdbg's runs have none


@cache
def _key() -> bytes:
    machine = _MACHINE_ID.read_bytes() if os.access(_MACHINE_ID, os.R_OK) else b""
    return machine + os.fsencode(f"{platform.node()} {_USER}")


def signature(graph_digest: str, session: str) -> str:
    """It shows neither user nor machine. Saving someone else's run again does not make it ours."""
    signed = ascii((graph_digest, session)).encode()
    return hmac.new(_key(), signed, "sha256").hexdigest()[:32] if is_own(session) else ""


def note_read(path: Path, index: Any, session: str) -> None:
    is_signed = index.get("signature") == signature(index["graph"], session)
    if not is_signed or path.stat().st_uid != _USER:
        _foreign_sessions.add(session)


def is_own(session: str) -> bool:
    """Whether the session is that of a program whose run this process has made or read."""
    return session not in _foreign_sessions
