"""Just enough of the Hugging Face hub, on loopback, to serve the folders under a root as repositories."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _lfs(path):
    facts = {"size": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest(), "pointerSize": 1}
    return {"lfs": facts} if path.suffix in (".safetensors", ".gguf") else {}


class Downloads(list):
    """The files that have been asked for whole. `before` is called with each shard's name, before it is sent."""

    def __init__(self):
        self.before, self.starts = None, []  # of the ranges that were asked for
        self.ranged = []  # the file of each of those
        self.drops = []  # for each of the next requests, how many bytes it gets before a hang-up. None: not a header
        self.ignores_ranges = False


@contextmanager
def serve_hub(root):
    """Yields its address, and its `Downloads`."""
    downloads = Downloads()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            path = self.path.partition("?")[0].strip("/")
            repository, _, rest = path.removeprefix("api/models/").partition("/revision/")[0].partition("/resolve/")
            commit = hashlib.sha1(repository.encode()).hexdigest()
            file = rest.partition("/")[2]
            found = (root / repository / file).exists()
            span = None if downloads.ignores_ranges else self.headers["Range"]
            if not found:
                body = b"{}"
            elif file:
                body = (root / repository / file).read_bytes()
                if span:
                    start, _, last = span.removeprefix("bytes=").partition("-")
                    body = body[int(start) : int(last) + 1]
                    downloads.starts.append(int(start))
                    downloads.ranged.append(file)
                elif self.command == "GET":
                    downloads.append(file)
                    if downloads.before and file.endswith(".safetensors"):
                        downloads.before(file)
            else:
                files = [
                    {"rfilename": str(x.relative_to(root / repository)), **_lfs(x)}
                    for x in (root / repository).rglob("*.*")
                ]
                body = json.dumps({"id": repository, "sha": commit, "siblings": files}).encode()
            sent = downloads.drops.pop(0) if downloads.drops else len(body)
            if sent is None:
                return
            self.send_response(404 if not found else 206 if span else 200)
            self.send_header(*(("X-Repo-Commit", commit) if found else ("X-Error-Code", "RepoNotFound")))
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            with suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(body[:sent] if self.command == "GET" else b"")

        do_GET = do_HEAD = respond  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", downloads
        server.shutdown()
