"""Python loads this at its start, since `macos_imitation.py` puts this folder on PYTHONPATH."""

import os
import resource
import socket
import sys

import psutil

from nestguard.config import platform

_environ = psutil.Process.environ
_socketpair = socket.socketpair
_getsockopt = socket.socket.getsockopt


def environ(process):
    """The kernel hides the variables of system programs, and psutil may fail over that."""
    # Debian's Python is in /usr/bin. A Mac's Python of this version is no system program.
    is_python = process.exe() == os.path.realpath(sys.executable)
    if process.exe().startswith(("/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/")) and not is_python:
        if process.pid % 2:
            raise SystemError("proc_environ returned a result with an exception set")
        return {}
    return _environ(process)


def socketpair(*args):
    pair = _socketpair(*args)
    for end in pair:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # Linux doubles it.
    return pair


def getsockopt(connection, *option):
    if option[:2] == (0, 2):  # SOL_LOCAL, LOCAL_PEERPID
        return _getsockopt(connection, socket.SOL_SOCKET, socket.SO_PEERCRED, 12)[:4]
    assert option[:2] != (socket.SOL_SOCKET, socket.SO_PEERCRED), "macOS has no SO_PEERCRED"
    return _getsockopt(connection, *option)


def imitate(set_attribute):
    set_attribute(platform, "IS_MACOS", True)
    set_attribute(platform, "CAFFEINATE", os.path.join(os.environ["MACOS_IMITATED"], "caffeinate"))
    set_attribute(psutil.Process, "environ", environ)
    set_attribute(socket, "socketpair", socketpair)
    set_attribute(socket.socket, "getsockopt", getsockopt)


if __name__ == "sitecustomize" and "MACOS_IMITATED" in os.environ:
    imitate(setattr)
    if "NESTGUARD_RUN_ID" not in os.environ:
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
