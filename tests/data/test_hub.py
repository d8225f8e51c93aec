"""The real `datasets` library reads from a stand-in for the Hub on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

NAME, COMMIT = "harbour/tides", "1" * 40
CONFIGS = [
    {
        "config_name": subset,
        "data_files": [{"split": s, "path": f"{subset}-{s}.jsonl"} for s in ("train", "test")],
    }
    for subset in ("en", "fr")
]
FILES = {"README.md": f"---\nconfigs: {json.dumps(CONFIGS)}\n---\n"} | {
    file["path"]: json.dumps({"text": f"From {file['path']}"}) + "\n"
    for config in CONFIGS
    for file in config["data_files"]
}
READER = f"""
import pathlib, sys
from qexport.checkpoint.text_files import TextFiles
from qexport.text.tokenizer import Tokenizer

Tokenizer(TextFiles(pathlib.Path(sys.argv[1])), 512)  # as in a run, where it hides torch a while

import datasets
from qexport.config.schema import Data
from qexport.data.readers import read_documents
from qexport.errors import InputError

datasets.config.USE_PARQUET_EXPORT = False  # it would ask the data set viewer, another host
for split in ("test", "dev"):
    try:
        print(list(read_documents(Data(data={NAME!r}, subset="fr", split=split), "data", 99)))
    except InputError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        listing = [
            {"type": "file", "path": name, "size": len(text), "oid": COMMIT}
            for name, text in FILES.items()
        ]
        if path.startswith(f"/datasets/{NAME}/resolve/"):
            body = FILES.get(path.rpartition("/")[2])
        elif path.startswith((f"/api/datasets/{NAME}/tree/", f"/api/datasets/{NAME}/paths-info/")):
            body = json.dumps(listing) if path.endswith((COMMIT, "main")) else None
        elif path.startswith(f"/api/datasets/{NAME}"):
            body = json.dumps({"id": NAME, "sha": COMMIT})
        else:
            body = None
        content = (body or "").encode()
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_POST = do_GET


@pytest.fixture
def hub_environment(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "NO_PROXY": "127.0.0.1",
        }
        server.shutdown()


def test_a_subset_and_split_are_streamed_by_name(hub_environment, checkpoint):
    # The libraries read their endpoint when they are imported, so this needs a new process.
    done = subprocess.run(
        [sys.executable, "-c", READER, checkpoint()],
        env=os.environ | hub_environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    found, refused = done.stdout.splitlines()
    assert found == "['From fr-test.jsonl']"
    assert "Available splits: ['train', 'test']" in refused
