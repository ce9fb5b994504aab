"""Runs accelgate as a pod would: python -P container.py ACCOUNT_FOLDER API_PORT ARGUMENTS...

Only root could put a ServiceAccount's files where Kubernetes mounts them, so the client is told of another folder.
"""

import os
import sys

from kubernetes.config import incluster_config

if __name__ == "__main__":
    account, port, *sys.argv[1:] = sys.argv[1:]
    os.environ |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": port}
    incluster_config.SERVICE_TOKEN_FILENAME = f"{account}/token"
    incluster_config.SERVICE_CERT_FILENAME = f"{account}/ca.crt"

    from webhook.cli import main

    main()
