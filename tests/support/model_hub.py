"""A mock of the Hugging Face Hub's routes for models, on loopback: creating, committing with LFS, and downloading."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from tests.support.dataset_hub import HubHandler, serve_hub

WRITE_TOKEN, READ_TOKEN = "hf_MadeUpTokenThatWrites1", "hf_MadeUpTokenThatReads2"
OWNER = "team"  # The only namespace that the tokens belong to.
_REPOSITORY_ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+?)(?:\.git)?(?:/(.*))?")


@dataclass
class Repository:
    private: bool
    files: dict[str, bytes] = field(default_factory=dict)
    num_commits: int = 0

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class _Handler(HubHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if path.startswith("/lfs/"):  # As with a signed URL, it needs no token.
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return self._reply(200)
        if path == "/api/validate-yaml":
            return self._answer({})
        if token not in (WRITE_TOKEN, READ_TOKEN):
            return self._answer({"error": "Invalid username or password."}, 401)
        if path == "/api/repos/create":
            return self._create(json.loads(body), token)
        route = _REPOSITORY_ROUTE.fullmatch(path)
        if not route or route[1] not in hub.repositories:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        name, action = route[1], route[2] or ""
        if self.command == "POST" or action == "auth-check/write":
            if token != WRITE_TOKEN or not name.startswith(f"{OWNER}/"):
                return self._answer({"error": "You have read access but not the required permissions"}, 403)
            return self._write(name, action, body)
        return self._read(name, action)

    do_HEAD = do_POST = do_PUT = do_GET

    def _answer(self, content, status=200):
        self._reply(status, {"Content-Type": "application/json"}, json.dumps(content).encode())

    def _create(self, request, token):
        name = f"{request['organization']}/{request['name']}"
        if token != WRITE_TOKEN or request["organization"] != OWNER:
            return self._answer({"error": "You don't have the rights to create a model under this namespace"}, 403)
        status = 409 if name in self.server.repositories else 200
        is_private = request.get("visibility") == "private" or request.get("private", False)
        self.server.repositories.setdefault(name, Repository(is_private))
        return self._answer({"url": f"{self.server.url}/{name}"}, status)

    def _read(self, name, action):
        repository = self.server.repositories[name]
        headers = {"X-Repo-Commit": repository.commit}
        if action.startswith("resolve/"):
            if (content := repository.files.get(action.split("/", 2)[2])) is None:
                return self._reply(404, headers | {"X-Error-Code": "EntryNotFound"})
            return self._reply(200, headers | {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, content)
        if action.startswith("tree/"):
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        siblings = [{"rfilename": file} for file in repository.files]
        return self._answer({"id": name, "sha": repository.commit, "private": repository.private, "siblings": siblings})

    def _write(self, name, action, body):
        hub, repository = self.server, self.server.repositories[name]
        if action.startswith("preupload/"):
            files = json.loads(body)["files"]
            modes = {file["path"]: "lfs" if file["path"].endswith(".safetensors") else "regular" for file in files}
            return self._answer(
                {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            )
        if action == "info/lfs/objects/batch":
            upload = {"actions": {"upload": {"href": f"{hub.url}/lfs/blob"}}}
            return self._answer({"objects": [each | upload for each in json.loads(body)["objects"]]})
        if not action.startswith("commit/"):
            return self._answer({})
        if hub.commit_status != 200:
            return self._answer({"error": "The storage quota is used up"}, hub.commit_status)
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "deletedFile":
                del repository.files[value["path"]]
            elif line["key"] != "header":
                is_lfs = line["key"] == "lfsFile"
                repository.files[value["path"]] = (
                    hub.blobs[value["oid"]] if is_lfs else base64.b64decode(value["content"])
                )
        repository.num_commits += 1
        return self._answer(
            {"commitUrl": f"{hub.url}/{name}/commit/{repository.commit}", "commitOid": repository.commit}
        )


def serve_models():
    """Serve an empty Hub. The server has its `url`, its `repositories` by name, and the `commit_status` to answer."""
    return serve_hub(_Handler, repositories={}, blobs={}, commit_status=200)
