"""How a typed line reaches a handler. Nothing here imports one."""
