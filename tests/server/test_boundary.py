"""The server's boundary with the engine, where import-linter cannot see it."""

import ast
import subprocess
import sys
from pathlib import Path

import moekit.server

ENGINE_INTERNALS = {"engine", "input_processor", "scheduler", "runner"}


def test_the_server_does_not_reach_through_llm():
    for path in Path(moekit.server.__file__).parent.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        assert not attributes & ENGINE_INTERNALS, path


def test_a_bad_port_or_key_is_found_without_importing_torch():
    program = "import sys, moekit.server.launcher; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
