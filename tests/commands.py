import os
import signal
import subprocess
import sys

COMMAND = [sys.executable, "-m", "moekit"]


def heed_ctrl_c():
    """For `preexec_fn`. A shell's background job ignores SIGINT, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def run(*arguments, stdin="", **environment):
    command, env = [*COMMAND, *map(str, arguments)], os.environ | environment
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, env=env, timeout=300
    )


def succeed(*arguments, **options):
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def refuse(*arguments, **options):
    """The one line that a failing command prints."""
    result = run(*arguments, **options)
    assert (result.returncode != 0, result.stdout) == (True, "")
    (line,) = result.stderr.splitlines()
    return line
