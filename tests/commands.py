"""Helpers that run the `moekit` command in a subprocess."""

import os
import signal
import subprocess
import sys

COMMAND = [sys.executable, "-m", "moekit"]


def heed_ctrl_c():
    """Restore SIGINT in a child, as `preexec_fn`. A shell's background job would ignore it."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def run(*arguments, stdin="", **environment):
    """Run a command. Other keywords are environment variables."""
    command = [*COMMAND, *map(str, arguments)]
    env = os.environ | environment
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, env=env, timeout=300
    )


def succeed(*arguments, **options):
    """Run a command that must succeed."""
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def refuse(*arguments, **options):
    """Run a command that must fail, and return the one line that it prints on stderr."""
    result = run(*arguments, **options)
    assert result.returncode != 0
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    return line
