"""Downloads, from a stand-in for the hub on the loopback address."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf_files
import pytest
from commands import refuse, succeed

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        self.server.requests.append((self.command, path, self.headers["Range"]))
        if not re.search("/owner/(open|gated)", path):
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": tag(d)} for n, d in files.items()
            ]
            self.reply(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            self.reply(200, json.dumps({"id": "owner/open", "sha": COMMIT}).encode())
        elif "/gated/" in path:
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            data = files[path.rpartition("/")[2]]
            first, last = re.findall(r"\d+", self.headers["Range"] or f"0-{len(data)}")
            self.reply(
                200, data[int(first) : int(last) + 1], {"ETag": tag(data), "X-Repo-Commit": COMMIT}
            )

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def tag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(talker, tmp_path):
    talker.oracle.save_pretrained(tmp_path / "shards", max_shard_size="13MB")
    paths = [*(tmp_path / "shards").iterdir(), talker.folder / "tokenizer.model"]
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.requests = {path.name: path.read_bytes() for path in paths}, []
        server.needed = set(server.files)
        server.files |= dict.fromkeys(
            ["consolidated.safetensors", "pytorch_model.bin", "modeling.py"], b"x"
        )
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "home" / "hub"),
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def downloaded(hub):
    whole = (path for method, path, part in hub.requests if method == "GET" and not part)
    return {path.rpartition("/")[2] for path in whole if "/resolve/" in path}


def test_only_what_is_needed_and_then_offline(hub):
    facts = json.loads(succeed("info", "-m", "owner/open", "--json", **hub.environment).stdout)
    assert facts["notes"] == facts["faults"] == []
    assert not any(name.endswith(".safetensors") for name in downloaded(hub))

    arguments = "generate", "Hello", "-m", "owner/open", "--max-tokens", 5, "--seed", 0
    online = succeed(*arguments, **hub.environment)
    assert downloaded(hub) == hub.needed
    assert "Downloading" in online.stderr
    hub.requests.clear()
    assert succeed(*arguments, **hub.environment).stdout == online.stdout
    assert not hub.requests


@pytest.mark.parametrize(
    ("repo", "offline", "named"),
    [
        ("owner/gated", "0", "hf auth login"),
        ("owner/absent", "0", "neither a folder"),
        ("owner/open", "1", "Cannot download"),
    ],
)
def test_failures_get_one_line(hub, repo, offline, named):
    assert named in refuse("generate", "a", "-m", repo, HF_HUB_OFFLINE=offline, **hub.environment)


def test_unknown_architecture_is_refused_before_the_weights(hub):
    hub.files["config.json"] = b'{"model_type": "gpt2"}'
    assert "gpt2" in refuse("generate", "a", "-m", "owner/open", **hub.environment)
    assert not any(name.endswith(".safetensors") for name in downloaded(hub))


def test_a_gguf_file_by_its_tag(hub, talker, tmp_path):
    gguf_files.write(talker, tmp_path / "Talker-Q8_0.gguf", split_max_tensors=15)
    parts = {path.name: path.read_bytes() for path in tmp_path.glob("*.gguf")}
    hub.files = parts | {"Talker-Q4_K_M.gguf": b"x"}
    assert "one of: Q4_K_M, Q8_0" in refuse("info", "-m", "owner/open", **hub.environment)
    succeed("info", "-m", "owner/open:q8_0", **hub.environment)
    assert not downloaded(hub)

    arguments = "generate", "Hello", "--max-tokens", 5, "--seed", 0, "-m"
    online = succeed(*arguments, "owner/open:Q8_0", **hub.environment)
    assert downloaded(hub) == parts.keys()
    hub.requests.clear()
    assert succeed(*arguments, "owner/open:Q8_0", **hub.environment).stdout == online.stdout
    assert not hub.requests
