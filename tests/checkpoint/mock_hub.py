"""A Hugging Face Hub on the loopback interface, which can fail any file or listing."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT, LISTING, DROP = "1" * 40, "the listing", "drop the connection"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folders = {}  # by repository id
        self.failures = {}  # a status or DROP, by file name or LISTING
        self.downloaded = []  # the files that were fetched whole


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        is_listing = parts[0] == "api"
        folder = self.server.folders.get("/".join(parts[2:4] if is_listing else parts[:2]))
        name = LISTING if is_listing else "/".join(parts[4:])
        if failure := self.server.failures.get(name):
            return None if failure == DROP else self.reply(failure)
        if not folder:
            return self.reply(404, error="RepoNotFound")
        if is_listing:
            tree = [
                {"type": "file", "path": str(file.relative_to(folder)), "size": 1, "oid": COMMIT}
                for file in folder.rglob("*.*")
            ]
            return self.reply(200, json.dumps(tree).encode())
        if not (folder / name).is_file():
            return self.reply(404, error="EntryNotFound")
        content = (folder / name).read_bytes()
        if span := self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            return self.reply(206, content[first : last + 1])
        if self.command == "GET":
            self.server.downloaded.append(name)
        return self.reply(200, content)

    do_HEAD = do_GET

    def reply(self, status, content=b"", error=None):
        self.send_response(status)
        if error:
            self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
