"""A mock of Google Cloud Storage on loopback, and processes that can reach nothing else.

The clients read their endpoints once in a process, so each test starts one.
"""

import http.server
import json
import os
import re
import subprocess
import sys
import threading
import time
import urllib.parse

from spec_jax.hardware.host import cache_folder

# Runs the commands that it is given as JSON, and ends what each one says with its exit status.
COMMANDS = """
import json, sys
from spec_jax.cli.main import main
for command in json.loads(sys.argv[1]):
    print(f"exit {main(command)}", file=sys.stderr)
"""
OBJECT = re.compile(r"/storage/v1/b/([^/]+)/o(?:/(.+))?")


class Handler(http.server.BaseHTTPRequestHandler):
    """The bucket "silent" never answers, "broken" and "t5-data" fail, and "slow" is slow."""

    def log_message(self, *_):
        pass

    def do_CONNECT(self):
        self.server.strays.append(self.path)
        self.reply(403)

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        if url.netloc:  # It was meant for another host, and came here as to a proxy.
            return self.do_CONNECT()
        if not (match := OBJECT.search(urllib.parse.unquote(url.path))):
            return self.reply(404)  # As for credentials, of which there are none.
        bucket, name = match[1], match[2] or ""
        if bucket == "silent":
            return self.server.closing.wait()
        if bucket in ("broken", "t5-data"):
            return self.reply(503)
        for prefix, status in self.server.refusals.items():
            if f"{bucket}/{name}".startswith(prefix):
                return self.reply(status, b'{"error": {"message": "Anonymous caller"}}')
        if (objects := self.server.buckets.get(bucket)) is None:
            return self.reply(404)
        if not name:
            return self.list(objects, dict(urllib.parse.parse_qsl(url.query)))
        if name not in objects:
            return self.reply(404)
        time.sleep(bucket == "slow")
        self.server.reads.append(f"{bucket}/{name}")
        self.read(objects[name])

    def list(self, objects, query):
        """In small pages, as a large folder would come."""
        first = query.get("pageToken") or query.get("startOffset", "")
        names = sorted(name for name in objects if first <= name < query.get("endOffset", "\x7f"))
        page = {"items": [{"name": name, "size": str(len(objects[name]))} for name in names[:50]]}
        page |= {"nextPageToken": names[50]} if names[50:] else {}
        self.reply(200, json.dumps(page).encode())

    def read(self, content):
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.reply(200, content)
        first, end = int(wanted[1]), int(wanted[2] or len(content) - 1) + 1
        extent = f"bytes {first}-{end - 1}/{len(content)}"
        self.reply(206, content[first:end], {"Content-Range": extent})

    def reply(self, status, body=b"{}", headers=None):
        self.send_response(status)
        usual = {"x-goog-generation": "1", "Content-Length": str(len(body))}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class MockStorage(http.server.ThreadingHTTPServer):
    """It serves until its `with` block ends.

    Attributes:
        buckets: For each, its objects' contents by their names.
        refusals: The status for every "bucket/name" that begins with a key.
        reads: Each "bucket/name" that was sent.
        strays: The other hosts that a process tried to reach.
    """

    request_queue_size = 128  # TensorStore opens many connections at once.

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.buckets, self.refusals = {"slow": {"file": b"content"}}, {}
        self.reads, self.strays = [], []
        self.home, self.closing = home, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set(), self.shutdown(), self.server_close()
        assert not self.strays

    def upload(self, source, place):
        """Copies a file or a folder to "bucket/name"."""
        bucket, _, name = place.partition("/")
        objects = self.buckets.setdefault(bucket, {})
        for path in filter(os.path.isfile, [source, *source.rglob("*")]):
            objects[name + str(path).removeprefix(str(source))] = path.read_bytes()

    def python(self, code, *arguments):
        """Runs code that finds no credentials. The mock is its every endpoint, and its proxy."""
        host = f"127.0.0.1:{self.server_port}"
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GOOGLE_") and not name.lower().endswith("_proxy")
        }
        metadata = "GCE_METADATA_ROOT", "GCE_METADATA_HOST", "GCE_METADATA_IP"
        urls = "TENSORSTORE_GCS_HTTP_URL", "STORAGE_EMULATOR_HOST", "http_proxy", "https_proxy"
        environment |= dict.fromkeys(metadata, host) | dict.fromkeys(urls, f"http://{host}")
        environment |= {
            "no_proxy": "127.0.0.1",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # It has its own endpoint, for gRPC.
            "FSSPEC_GS_TOKEN": "anon",
            "NO_GCE_CHECK": "true",
            "JAX_PLATFORMS": "cpu",
            "CLOUDSDK_CONFIG": str(self.home),
            "HOME": str(self.home),
            "HF_HUB_OFFLINE": "1",
            "SPEC_JAX_CACHE": str(cache_folder().parent),  # Or the kernel would be built again.
        }
        command = [sys.executable, "-c", code, *arguments]
        return subprocess.run(
            command, env=environment, cwd=self.home, capture_output=True, text=True, timeout=300
        )

    def commands(self, commands, before=""):
        """Each `spec-jax` command's exit status and standard error, after the code `before`."""
        done = self.python(before + COMMANDS, json.dumps(commands))
        assert done.returncode == 0, done.stderr
        parts = re.split(r"^exit (\d+)\n", done.stderr, flags=re.MULTILINE)
        return list(zip(map(int, parts[1::2]), parts[:-1:2], strict=True))
