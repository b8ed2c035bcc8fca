"""Running the command line: in this process, in a child, or on a terminal."""

import contextlib
import fcntl
import io
import json
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
from pathlib import Path
from typing import NamedTuple

from ckptkeeper.cli import main

COMMAND = [sys.executable, "-m", "ckptkeeper"]


class Result(NamedTuple):
    out: str
    err: str

    @property
    def words(self):
        """The output, whatever its line breaks and padding."""
        return " ".join(self.out.split())

    @property
    def json(self):
        return json.loads(self.out)


def cli(*arguments, status=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            actual = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            actual = stop.code
    assert actual == status, out.getvalue() + err.getvalue()
    return Result(out.getvalue(), err.getvalue())


def refusal(*arguments, status=2):
    """The one line that a command which fails must print."""
    out, err = cli(*arguments, status=status)
    assert (out, err.count("\n")) == ("", 1), out + err
    return err


def snapshot(folder):
    """Changes if anything below `folder` is written, even if it is then removed."""
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in [Path(folder), *Path(folder).rglob("*")]}


def without_colour(text):
    return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", text).replace("\r\n", "\n")


class Terminal:
    """A child whose three streams are one pseudo-terminal."""

    def __init__(self, *command, columns=80, env=None):
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        inherited = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "NO_COLOR")}
        environment = inherited | {"TERM": "xterm", "JAX_PLATFORMS": "cpu"} | (env or {})
        self.child = subprocess.Popen(list(map(str, command)), stdin=slave, stdout=slave, stderr=slave, env=environment)
        os.close(slave)
        self._data = b""

    def expect(self, text):
        while text not in without_colour(self._data.decode(errors="replace")):
            assert self._read(), self._data

    def type(self, text):
        os.write(self._master, text.encode())

    def finish(self, status=0):
        """All that was shown."""
        while self._read():
            pass
        os.close(self._master)
        assert self.child.wait() == status, self._data
        return self._data.decode()

    def _read(self):
        if not select.select([self._master], [], [], 120)[0]:
            self.child.kill()
            raise TimeoutError(self._data)
        try:
            more = os.read(self._master, 65536)
        except OSError:  # how Linux says that the child has gone
            return False
        self._data += more
        return bool(more)
