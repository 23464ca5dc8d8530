"""Stands in for a program that a fork server runs: client.py ADDRESS ARGUMENT..."""

import marshal
import os
import signal
import socket
import sys

FORWARDED = ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGWINCH", "SIGUSR1", "SIGUSR2"]

address, *arguments = sys.argv[1:]
connection = socket.socket(socket.AF_UNIX)
connection.connect(address)
socket.send_fds(connection, [b"."], [0, 1, 2])
connection.sendall(marshal.dumps((arguments, os.getcwd(), dict(os.environ))))
replies = connection.makefile("rb")
program = marshal.load(replies)


def forward(number, frame):
    if os.path.exists(f"/proc/{program}"):
        os.kill(program, number)


for name in FORWARDED:
    signal.signal(getattr(signal, name), forward)
status = marshal.load(replies)
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
os._exit(status)
