"""A mock of the Hugging Face Hub's routes for datasets, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_ROUTE = re.compile(r"/(?:api/)?datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if not (route := _ROUTE.fullmatch(urlsplit(self.path).path)):
            return self._reply(404)
        name, action, revision, file = (unquote(part or "") for part in route.groups())
        if name not in self.server.repositories:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        revisions = self.server.repositories[name]
        revision = revision or "main"
        if not (branch := next((each for each in revisions if revision in (each, commit_of(each))), None)):
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        folder, commit = revisions[branch], commit_of(branch)
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        if action == "resolve" and file not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if action == "resolve":
            return self._reply(200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[file])}"'}, files[file])
        if action == "tree":
            answer = [{"type": "file", "path": p, "size": len(b), "oid": _digest(b)} for p, b in files.items()]
        else:
            answer = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
        return self._reply(200, body=json.dumps(answer).encode())

    do_HEAD = do_GET

    def _reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()


def commit_of(branch):
    return _digest(branch.encode())


def serve_datasets(repositories):
    """Serve {name: {branch: folder}}. The server has its `url`, and the paths of its `requests`."""
    return serve_hub(HubHandler, repositories=repositories, requests=[])


@contextmanager
def serve_hub(handler, **state):
    """Run a handler on a free port. The server has its `url`, and the `state` as attributes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(state, url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
