"""make image-test: builds the Dockerfile with buildah, and serves one review from the image. Usually needs root."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import httpx

from devcluster import ROOT
from devcluster.buildah import buildah
from devcluster.process import free_port, wait_for

_REQUEST = {
    "uid": "1",
    "operation": "CREATE",
    "object": {"spec": {"containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]}},
}


def main(base_image: str) -> None:
    with buildah() as builder:
        builder.build(ROOT, "accelgate", base_image)
        for image in json.loads(builder.run("images", "--json")):
            print(f"{image['size']:>8}  {(image['names'] or ['the base image'])[0]}")
        container, port = builder.container("accelgate"), free_port()
        serve = [*builder.command, "run", "--isolation=chroot", container, "--", "accelgate", "serve", f"--port={port}"]
        print("user:", builder.run("run", "--isolation=chroot", container, "--", "id", "-u"))
        marker = builder.folder / "started"
        marker.touch()
        with subprocess.Popen(serve, env=builder.environment, start_new_session=True) as server:
            try:
                _send_a_review(f"http://127.0.0.1:{port}")
            finally:
                os.killpg(server.pid, signal.SIGTERM)
        find = ["find", builder.run("mount", container), "-type", "f", "-newer", str(marker)]
        if written := subprocess.run(find, check=True, capture_output=True, text=True).stdout:
            sys.exit(f"the server wrote to its root:\n{written}")
        print("It served a review, and wrote nothing to its root.")


def _send_a_review(url: str) -> None:
    with httpx.Client(base_url=url, trust_env=False) as client:

        def ready() -> bool:
            with contextlib.suppress(httpx.TransportError):
                return client.get("/readyz").is_success
            return False

        wait_for(ready, "the server in the image")
        review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": _REQUEST}
        if "patch" not in client.post("/mutate/enforce", json=review).json()["response"]:
            sys.exit("the GPU pod was not patched")


if __name__ == "__main__":
    main(sys.argv[1])
