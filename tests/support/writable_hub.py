"""The part of the hub's API that publishing and its readers use, in memory: repos, commits, tags and LFS."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

TOKEN = "hf_writer"
ROUTE = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+?)(?:\.git)?(?:/([a-z-]+)(?:/([^/]+))?(?:/(.*))?)?")


def is_large(name):
    return name.endswith((".mp4", ".parquet", ".tar"))


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@dataclass
class Repo:
    private: bool
    history: list = field(default_factory=lambda: [{".gitattributes": b"*.mp4 filter=lfs"}])
    tags: dict = field(default_factory=dict)

    def number(self, revision):
        if re.fullmatch(r"\d{40}", revision):
            return int(revision)
        return len(self.history) - 1 if revision == "main" else self.tags.get(revision)

    def files(self, revision="main"):
        return self.history[self.number(revision)]


class WritableHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.received = {}, {}, []
        self.commits_left = None
        """After that many, commits fail."""
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, body=None, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps({} if body is None else body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def serve(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.startswith("/blobs/"):
            hub.blobs[sha256(self.body)] = self.body
            hub.received.append(sha256(self.body))
            return self.answer()
        if path == "/api/validate-yaml":
            licence = yaml.safe_load(json.loads(self.body)["content"].split("---")[1]).get("license", "other")
            return self.answer(status=200 if licence in ("odc-by", "mit", "other") else 400)
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer(status=401)
        if path == "/api/whoami-v2":
            return self.answer({"name": "me"})
        if path == "/api/repos/create":
            asked = json.loads(self.body)
            name = f"{asked['organization']}/{asked['name']}"
            hub.repos[name] = Repo(asked.get("private") or asked.get("visibility") == "private")
            return self.answer({"url": f"{hub.endpoint}/datasets/{name}"})
        route = ROUTE.fullmatch(path)
        if not route or route[1] not in hub.repos:
            return self.answer(status=404, X_Error_Code="RepoNotFound")
        self.name, self.repo, verb, self.revision = route[1], hub.repos[route[1]], route[2], route[3] or "main"
        if verb != "info" and self.repo.number(self.revision) is None:
            return self.answer(status=404, X_Error_Code="RevisionNotFound")
        return getattr(self, f"on_{verb or 'revision'}")(route[4])

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    @property
    def sha(self):
        return f"{self.repo.number(self.revision):040d}"

    def on_revision(self, _):
        files = [{"rfilename": name} for name in self.repo.files(self.revision)]
        self.answer({"id": self.name, "sha": self.sha, "private": self.repo.private, "siblings": files})

    def on_settings(self, _):
        asked = json.loads(self.body)
        self.repo.private = asked.get("private") or asked.get("visibility") == "private"
        self.answer()

    def on_tree(self, _):
        self.answer(
            [
                {"type": "file", "path": name, "size": len(content), "oid": blob_id(content)}
                | (
                    {"lfs": {"oid": sha256(content), "size": len(content), "pointerSize": 134}}
                    if is_large(name)
                    else {}
                )
                for name, content in self.repo.files(self.revision).items()
            ]
        )

    def on_resolve(self, name):
        if (content := self.repo.files(self.revision).get(name)) is None:
            return self.answer(status=404, X_Error_Code="EntryNotFound", X_Repo_Commit=self.sha)
        return self.answer(content, X_Repo_Commit=self.sha, ETag=f'"{blob_id(content)}"')

    def on_refs(self, _):
        tags = [
            {"name": tag, "ref": f"refs/tags/{tag}", "targetCommit": f"{at:040d}"} for tag, at in self.repo.tags.items()
        ]
        self.answer({"branches": [], "converts": [], "tags": tags})

    def on_tag(self, _):
        if self.command == "DELETE":
            del self.repo.tags[self.revision]
        elif (tag := json.loads(self.body)["tag"]) in self.repo.tags:
            return self.answer(status=409)
        else:
            self.repo.tags[tag] = self.repo.number(self.revision)
        return self.answer()

    def on_preupload(self, _):
        names = [each["path"] for each in json.loads(self.body)["files"]]
        modes = [
            {"path": name, "uploadMode": "lfs" if is_large(name) else "regular", "shouldIgnore": False}
            for name in names
        ]
        self.answer({"files": modes})

    def on_info(self, _):
        upload = {"actions": {"upload": {"href": f"{self.server.endpoint}/blobs/new"}}}
        asked = json.loads(self.body)["objects"]
        self.answer({"objects": [each | ({} if each["oid"] in self.server.blobs else upload) for each in asked]})

    def on_commit(self, _):
        hub, files = self.server, dict(self.repo.files())
        if hub.commits_left == 0:
            return self.answer(status=400)
        hub.commits_left = hub.commits_left and hub.commits_left - 1
        for kind, change in ((line["key"], line["value"]) for line in map(json.loads, self.body.splitlines())):
            if kind == "deletedFile":
                del files[change["path"]]
            elif kind != "header":
                files[change["path"]] = (
                    base64.b64decode(change["content"]) if kind == "file" else hub.blobs[change["oid"]]
                )
        self.repo.history.append(files)
        return self.answer(
            {"commitUrl": f"{hub.endpoint}/datasets/{self.name}/commit/{self.sha}", "commitOid": self.sha}
        )
