"""Starts `moekit serve` as a real process, for the server's tests."""

import re
import socket
import subprocess
import time
from urllib.parse import urlsplit

import httpx2
import openai
from commands import COMMAND
from prometheus_client.parser import text_string_to_metric_families

HELLO = [{"role": "user", "content": "Hello"}]


class Server:
    """A server on a free port, with an `openai` client and a plain HTTP client for it."""

    def __init__(self, folder, *arguments, command=COMMAND, key=None):
        arguments = ["serve", "-m", folder, "--port", 0, *arguments]
        if key:
            arguments += ["--api-key", key]
        self.process = subprocess.Popen(
            [*command, *map(str, arguments)], stderr=subprocess.PIPE, text=True
        )
        self.log = ""
        while not (found := re.search(r"Chat at (\S+),", self.log)):
            line = self.process.stderr.readline()
            self.log += line
            assert line, self.log
        self.url = found[1]
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx2.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, http_client=self.http
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.kill()
        self.log += self.process.communicate()[1]

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def complete(self, prompt="Hello", **options):
        return self.client.completions.create(model="any", prompt=prompt, **options)

    def send_raw(self, headers, body=b""):
        """Send a completion request over a plain socket, and return the socket unread."""
        address = urlsplit(self.url)
        connection = socket.create_connection((address.hostname, address.port), timeout=60)
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n".encode() + body
        )
        return connection

    def metric(self, name, **labels):
        """Sum the samples of a metric that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def wait_for_metric(self, value, name, **labels):
        """Wait until a metric has this value."""
        deadline = time.monotonic() + 60
        while self.metric(name, **labels) != value:
            assert time.monotonic() < deadline
            time.sleep(0.02)
