"""Reads the Delta table in the given folder from a stand-in bucket, and prints its events and the files fetched.

Delta's readers have cloud clients of their own, which may ask a metadata server for credentials. So run this only in
a network namespace that has nothing but loopback.
"""

import json
import os
import pathlib
import sys
import threading
import urllib.parse
from xml.sax.saxutils import escape

from tests.bucket import Bucket


class XmlBucket(Bucket):
    """Also answers the reads of the XML API, which those clients use."""

    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = type("Handler", (self.RequestHandlerClass,), {"do_HEAD": _serve_head})
        self.fetched = set()

    def answer(self, method, path, query, headers, body):
        if not path.startswith("/bucket"):
            return super().answer(method, path, query, headers, body)
        if "list-type" in query:
            return 200, self._xml_listing(query)
        name = urllib.parse.unquote(path).removeprefix("/bucket/")
        if name not in self.objects:
            return 404, b""
        self.fetched.add(name)
        status, data, extra = self._content(name, headers)
        return status, data, extra | {"ETag": "1", "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}

    def _xml_listing(self, query):
        _, found = self._listing(query.get("prefix", ""), query.get("delimiter", ""))
        entries = [
            f"<Contents><Key>{escape(item['name'])}</Key><Size>{item['size']}</Size>"
            f"<LastModified>{item['updated']}</LastModified></Contents>"
            for item in found["items"]
            if item["name"] > query.get("start-after", "")
        ]
        return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode()


def _serve_head(handler):
    status, data, *extra = handler.server.answer("GET", handler.path, {}, {}, b"")
    handler.send_response(status)
    for name, value in {"Content-Length": len(data), **dict(*extra)}.items():
        handler.send_header(name, value)
    handler.end_headers()


def main(folder):
    bucket = XmlBucket()
    threading.Thread(target=bucket.serve_forever, daemon=True).start()
    account = dict.fromkeys(["private_key", "private_key_id", "client_email"], "")
    account |= {"gcs_base_url": f"http://{bucket.address}", "disable_oauth": True}
    os.environ |= bucket.environment() | {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account), "no_proxy": "127.0.0.1"}
    for path in filter(pathlib.Path.is_file, folder.rglob("*")):
        bucket.put(f"log/{path.relative_to(folder)}", path.read_bytes())

    import jaxdomain as jd  # only now, as the bucket's clients read the environment once

    log = jd.read_events("gs://bucket/log", jd.Schema(user="user", time="time", fields={"kind": "category"}))
    print(json.dumps({"events": log.num_events, "fetched": sorted(bucket.fetched | bucket.downloads())}))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
