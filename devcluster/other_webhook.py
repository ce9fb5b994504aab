"""Somebody else's mutating webhook, which runs after accelgate's."""

import base64
import contextlib
import http.server
import json
import ssl
import threading
from collections.abc import Callable, Iterator

from devcluster.plane import Plane
from webhook.kube import Json
from webhook.registration.objects import MUTATING
from webhook.review import encode

POD_CREATION = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}


@contextlib.contextmanager
def other_webhook(plane: Plane, namespace: str, patch_for: Callable[[Json], list[Json]]) -> Iterator[None]:
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            review = json.loads(self.rfile.read(int(self.headers["content-length"])))
            patch = base64.b64encode(json.dumps(patch_for(review)).encode()).decode()
            body = encode({"uid": review["request"]["uid"], "allowed": True, "patchType": "JSONPatch", "patch": patch})
            head = b"HTTP/1.0 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body)
            self.wfile.write(head + body)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(plane.folder / "tls.crt", plane.folder / "tls.key")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        bundle = base64.b64encode((plane.folder / "ca.crt").read_bytes()).decode()
        webhook = {
            "name": "other.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"url": f"https://127.0.0.1:{server.server_port}", "caBundle": bundle},
            "rules": [POD_CREATION],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        }
        plane.call("POST", MUTATING, {"metadata": {"name": "zzz-other"}, "webhooks": [webhook]})
        try:
            yield
        finally:
            plane.call("DELETE", f"{MUTATING}/zzz-other")
            server.shutdown()
