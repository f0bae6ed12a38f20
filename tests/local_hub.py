"""One dataset on a loopback server that replies as the Hub's documentation and its client's source describe."""

import hashlib
import io
import json
import re
from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, quote, unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from isolation import http_server

NAME, PAGE = "owner/name", 25


def parquet(records, rows=None):
    pq.write_table(pa.Table.from_pylist(records), file := io.BytesIO(), row_group_size=rows)
    return file.getvalue()


def card(*configs):
    return f"---\n{json.dumps({'configs': configs})}\n---\nAbout.\n".encode()


@cache
def _entry(path, content):
    entry = {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 134}
    return entry | ({"lfs": large} if path.endswith((".parquet", ".gz")) else {})


class Hub:
    """`limited` has the words of paths whose next request gets a 429. With a `token`, the dataset is gated."""

    def __init__(self):
        self.commits, self.refs, self.blobs = {}, {}, {}
        self.token, self.limited, self.requests, self.sent = None, [], [], defaultdict(list)

    def commit(self, files):
        files = self.commits.get(self.refs.get("main"), {}) | files
        self.refs["main"] = sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha] = files
        return sha

    def times_sent(self, path):
        """For each byte of a file."""
        counts = np.zeros(len(self.commits[self.refs["main"]][path]), int)
        for start, end in self.sent[path]:
            counts[start:end] += 1
        return counts

    def _content(self, path, content, request):
        if request.command == "HEAD":
            return 200, content, {}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "bytes=0-"))
        start, end = int(asked[1]), min(len(content), int(asked[2] or len(content)) + 1)
        self.sent[path].append((start, end))
        if "Range" not in request.headers:
            return 200, content, {}
        return 206, content[start:end], {"Content-Range": f"bytes {start}-{end - 1}/{len(content)}"}

    def _tree(self, files, folder, url):
        query, prefix = parse_qs(url.query), f"{folder}/".lstrip("/")
        entries = {}
        for path in sorted(path for path in files if path.startswith(prefix)):
            entries |= {path[: one.start()]: None for one in re.finditer("/", path) if one.start() >= len(prefix)}
            entries[path] = files[path]
        if not entries:
            return 404, b"", {"X-Error-Code": "EntryNotFound"}
        deep = query.get("recursive", [""])[0].lower() == "true"
        paths, at = (
            [path for path in entries if deep or "/" not in path[len(prefix) :]],
            int(query.get("cursor", [0])[0]),
        )
        page = [
            _entry(path, files[path]) if path in files else {"type": "directory", "path": path, "oid": "0" * 40}
            for path in paths[at : at + PAGE]
        ]
        more = f'<{self.url}{url.path}?recursive={deep}&cursor={at + PAGE}>; rel="next"'
        return 200, page, {"Link": more} if at + PAGE < len(paths) else {}

    def reply(self, request):
        url = urlsplit(request.path)
        self.requests.append(url.path)
        if word := next((word for word in self.limited if word in url.path), None):
            self.limited.remove(word)
            policy = '"fixed window";"api";q=500;w=300'
            return 429, b"", {"RateLimit": '"api";r=0;t=77', "RateLimit-Policy": policy}
        if url.path.startswith("/cdn/"):
            return self._content(*self.blobs[url.path], request)
        known = re.fullmatch(rf"(?:/api)?/datasets/{NAME}(?:/(\w+)/([^/]+)/?(.*))?", url.path)
        if not known:
            return 401, b"", {"X-Error-Message": "Invalid username or password."}
        verb, revision, path = known[1], unquote(known[2] or "main"), unquote(known[3] or "")
        if (sha := self.refs.get(revision, revision)) not in self.commits:
            return 404, b"", {"X-Error-Code": "RevisionNotFound"}
        files = self.commits[sha]
        if verb == "tree":
            return self._tree(files, path, url)
        if verb == "commits":
            about = {"authors": [], "date": "2025-01-01T00:00:00.000Z", "title": "", "message": ""}
            return 200, [about | {"id": one} for one in reversed(self.commits)], {}
        if verb != "resolve":
            return 200, {"id": NAME, "sha": sha}, {}
        if self.token and path != "README.md" and request.headers.get("Authorization") != f"Bearer {self.token}":
            return 403 if "Authorization" in request.headers else 401, b"", {"X-Error-Code": "GatedRepo"}
        if path not in files:
            return 404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha}
        entry = _entry(path, files[path])
        if "lfs" in entry:
            self.blobs[blob := f"/cdn/{entry['lfs']['oid']}/{quote(path)}"] = path, files[path]
            return 302, b"", {"Location": self.url + blob, "X-Repo-Commit": sha}
        status, body, headers = self._content(path, files[path], request)
        return status, body, headers | {"X-Repo-Commit": sha, "ETag": f'"{entry["oid"]}"'}


@contextmanager
def serving():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, headers = hub.reply(self)
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with http_server(Handler) as hub.url:
        yield hub
