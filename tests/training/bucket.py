"""A stand-in for Google Cloud Storage on loopback: the part of its JSON API that gcsfs and TensorStore use."""

import email
import http.server
import itertools
import json
import re
import threading
import urllib.parse


class Bucket(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.generations, self.lock = {}, itertools.count(1), threading.Lock()
        self.address = f"127.0.0.1:{self.server_port}"

    def environment(self):
        """Points every client here, and away from credentials and from the cloud's metadata server."""
        return {
            "STORAGE_EMULATOR_HOST": f"http://{self.address}",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{self.address}",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "FSSPEC_GCS": json.dumps({"token": "anon"}),
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], self.address),
        }

    def describe(self, name):
        data, generation = self.objects[name]
        times = dict.fromkeys(["timeCreated", "updated"], "2024-01-01T00:00:00.000Z")
        return {"kind": "storage#object", "name": name, "size": str(len(data)), "generation": str(generation)} | times

    def put(self, name, data):
        self.objects[name] = data, next(self.generations)
        return 200, self.describe(name)

    def listing(self, prefix="", delimiter="", **_):
        names = sorted(name for name in self.objects if name.startswith(prefix))
        nested = [name for name in names if delimiter and delimiter in name[len(prefix) :]]
        prefixes = sorted({name[: name.index(delimiter, len(prefix)) + 1] for name in nested})
        items = [self.describe(name) for name in names if name not in nested]
        return 200, {"kind": "storage#objects", "items": items, "prefixes": prefixes}

    def answer(self, method, path, query, headers, body):
        parts = [urllib.parse.unquote(part) for part in path.partition("/b/")[2].split("/")]
        name = parts[2] if len(parts) > 2 else query.get("name")
        if query.get("uploadType") == "resumable":
            return 200, {}, {"Location": f"http://{self.address}{path}?{urllib.parse.urlencode({'name': name})}"}
        if query.get("uploadType") == "multipart":
            message = email.message_from_bytes(f"Content-Type: {headers['Content-Type']}\n\n".encode() + body)
            description, body = (part.get_payload(decode=True) for part in message.get_payload())
            name = json.loads(description)["name"]
        generation = str(self.objects.get(name, (b"", 0))[1])
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, {"error": {"code": 412, "message": "Precondition Failed"}}
        if path.startswith("/upload/"):
            return self.put(name, body)
        if name is None:
            return self.listing(**query) if len(parts) > 1 else (200, {"kind": "storage#bucket", "name": parts[0]})
        if name not in self.objects:
            return 404, {"error": {"code": 404, "message": "Not Found"}}
        if method == "DELETE":
            del self.objects[name]
            return 204, b""
        if "moveTo" in parts:
            return self.put(parts[-1], self.objects.pop(name)[0])
        if "rewriteTo" in parts:
            return 200, {"done": True, "resource": self.put(parts[-1], self.objects[name][0])[1]}
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b""
        if query.get("alt") != "media":
            return 200, self.describe(name)
        data, extra = self.objects[name][0], {"x-goog-generation": generation}
        if not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", ""))):
            return 200, data, extra
        start = int(match[1])
        part = data[start : int(match[2] or len(data)) + 1]
        return 206, part, extra | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"}


class _Handler(http.server.BaseHTTPRequestHandler):
    def serve(self):
        url = urllib.parse.urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            query = dict(urllib.parse.parse_qsl(url.query))
            status, content, *extra = self.server.answer(self.command, url.path, query, self.headers, body)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        kind = "application/octet-stream" if isinstance(content, bytes) else "application/json"
        self.send_response(status)
        for name, value in {"Content-Length": len(data), "Content-Type": kind, **dict(*extra)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def log_message(self, *_):
        pass
