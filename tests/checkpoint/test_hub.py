"""Tests downloads against a mock of the Hugging Face hub on the loopback address."""

import copy
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf_files
import peft
import pytest
import transformers
from checkpoints import edit_json
from commands import refuse, succeed

COMMIT = "1" * 40


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        files = self.server.adapter_files if "-adapter" in path else self.server.files
        self.server.requests.append((self.command, path, self.headers["Range"]))
        if not re.search("/owner/(open|gated)", path):
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": etag(d)}
                for n, d in files.items()
            ]
            self.reply(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            self.reply(200, json.dumps({"id": "owner/open", "sha": COMMIT}).encode())
        elif "/gated/" in path:
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif path.rpartition("/")[2] not in files:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        else:
            data = files[path.rpartition("/")[2]]
            first, last = re.findall(r"\d+", self.headers["Range"] or f"0-{len(data)}")
            self.reply(
                200, data[int(first) : int(last) + 1], {"ETag": etag(data), "X-Repo-Commit": COMMIT}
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


def etag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(talker, tmp_path):
    talker.oracle.save_pretrained(tmp_path / "shards", max_shard_size="13MB")
    paths = [*(tmp_path / "shards").iterdir(), talker.folder / "tokenizer.model"]
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.files = {path.name: path.read_bytes() for path in paths}
        server.requests = []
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


def downloaded_files(hub):
    """Return the names of the files that were requested whole."""
    whole = (
        path for method, path, byte_range in hub.requests if method == "GET" and not byte_range
    )
    return {path.rpartition("/")[2] for path in whole if "/resolve/" in path}


def test_only_needed_files_are_downloaded_and_only_once(hub):
    info = json.loads(succeed("info", "-m", "owner/open", "--json", **hub.environment).stdout)
    assert info["notes"] == info["faults"] == []
    assert not any(name.endswith(".safetensors") for name in downloaded_files(hub))

    arguments = "generate", "Hello", "-m", "owner/open", "--max-tokens", 5, "--seed", 0
    online = succeed(*arguments, **hub.environment)
    assert downloaded_files(hub) == hub.needed
    assert "Downloading" in online.stderr
    hub.requests.clear()
    assert succeed(*arguments, **hub.environment).stdout == online.stdout
    assert not hub.requests


CACHED_BY_TRANSFORMERS = """
import sys, httpx2, huggingface_hub, peft, torch, transformers, moekit

model = transformers.AutoModelForCausalLM.from_pretrained("owner/open")
if sys.argv[1] == "adapter":
    model = peft.PeftModel.from_pretrained(model, "owner/open-adapter")
else:
    transformers.AutoTokenizer.from_pretrained("owner/open")
expected = model(torch.tensor([[1, 5, 9]])).logits[0]

requests = []
def no_network(transport, request):
    requests.append(request)
    raise httpx2.ConnectError("There is no network")
httpx2.HTTPTransport.handle_request = no_network

name = "owner/open-adapter" if sys.argv[1] == "adapter" else "owner/open"
for offline in (False, True):
    huggingface_hub.constants.HF_HUB_OFFLINE = offline
    llm = moekit.load(name, "f32")
    torch.testing.assert_close(llm.logits([1, 5, 9]), expected, atol=1e-4, rtol=0)
    assert sys.argv[1] == "adapter" or (llm.tokenizer.encode("Hi") and not requests)
    moekit.load(f"{name}@main", "f32")
    requests.clear()
"""


@pytest.mark.parametrize("repo_type", ["sharded", "adapter"])
def test_what_transformers_has_cached_needs_no_network(hub, talker, tmp_path, repo_type):
    """Shards leave a listing in the cache. One file leaves none, and here no tokenizer either."""
    folder = tmp_path / "repository"
    if repo_type == "adapter":
        talker.oracle.save_pretrained(folder)
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        peft.get_peft_model(copy.deepcopy(talker.oracle), config).save_pretrained(tmp_path / "lora")
        edit_json(tmp_path / "lora/adapter_config.json", base_model_name_or_path="owner/open")
        hub.adapter_files = {p.name: p.read_bytes() for p in (tmp_path / "lora").iterdir()}
        hub.files = {}
    transformers.AutoTokenizer.from_pretrained(talker.folder).save_pretrained(folder)
    hub.files |= {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.files |= {"params.json": b"{}", "tokenizer.model.v3": b"x"}
    command = [sys.executable, "-c", CACHED_BY_TRANSFORMERS, repo_type]
    done = subprocess.run(command, env=os.environ | hub.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("repo", "offline", "message"),
    [
        ("owner/gated", "0", "hf auth login"),
        ("owner/absent", "0", "neither a folder"),
        ("owner/open", "1", "Cannot download"),
    ],
)
def test_hub_failures_give_a_one_line_error(hub, repo, offline, message):
    assert message in refuse("generate", "a", "-m", repo, HF_HUB_OFFLINE=offline, **hub.environment)


def test_unknown_architecture_is_refused_before_the_weights(hub):
    hub.files["config.json"] = b'{"model_type": "gpt2"}'
    assert "gpt2" in refuse("generate", "a", "-m", "owner/open", **hub.environment)
    assert not any(name.endswith(".safetensors") for name in downloaded_files(hub))


def test_a_gguf_file_is_selected_by_its_tag(hub, talker, tmp_path):
    gguf_files.write(talker, tmp_path / "Talker-Q8_0.gguf", split_max_tensors=15)
    parts = {path.name: path.read_bytes() for path in tmp_path.glob("*.gguf")}
    hub.files = parts | {"Talker-Q4_K_M.gguf": b"x"}
    assert "one of: Q4_K_M, Q8_0" in refuse("info", "-m", "owner/open", **hub.environment)
    succeed("info", "-m", "owner/open:q8_0", **hub.environment)
    assert not downloaded_files(hub)

    arguments = "generate", "Hello", "--max-tokens", 5, "--seed", 0, "-m"
    online = succeed(*arguments, "owner/open:Q8_0", **hub.environment)
    assert downloaded_files(hub) == parts.keys()
    hub.requests.clear()
    assert succeed(*arguments, "owner/open:Q8_0", **hub.environment).stdout == online.stdout
    assert not hub.requests
