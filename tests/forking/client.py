"""Stands in for a program that a fork server runs: client.py ADDRESS ARGUMENT..."""

import marshal
import os
import signal
import socket
import sys

FORWARDED = ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGWINCH", "SIGUSR1", "SIGUSR2"]

# Held back until they can be passed on, since the program may be running before this knows of it.
numbers = [getattr(signal, name) for name in FORWARDED]
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
address, *arguments = sys.argv[1:]
connection = socket.socket(socket.AF_UNIX)
connection.connect(address)
socket.send_fds(connection, [b"."], [0, 1, 2])
connection.sendall(marshal.dumps((arguments, os.getcwd(), dict(os.environ))))
replies = connection.makefile("rb")
program = marshal.load(replies)


def forward(number, frame):
    try:  # noqa: SIM105 (to import contextlib would slow each start)
        os.kill(program, number)
    except ProcessLookupError:
        pass


for number in numbers:
    signal.signal(number, forward)
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
status = marshal.load(replies)
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
os._exit(status)
