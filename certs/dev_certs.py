"""Writes a throwaway CA and a serving certificate, for running the webhook on your own machine.

python certs/dev_certs.py DIR [HOST ...]
accelgate serve --tls-cert DIR/tls.crt --tls-key DIR/tls.key
"""

import argparse
from datetime import timedelta
from pathlib import Path

from webhook.tls.certificates import new_authority, new_leaf, to_pem

_LIFETIME = timedelta(days=30)


def write_certificates(folder: Path, *hosts: str) -> None:
    """ca.crt, tls.crt and tls.key. The CA's key is not kept."""
    authority = new_authority(_LIFETIME)
    certificate, key = new_leaf(authority, ["localhost", "127.0.0.1", *hosts], _LIFETIME).pem()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tls.key").touch(0o600)
    (folder / "tls.key").write_bytes(key)
    (folder / "tls.crt").write_bytes(certificate)
    (folder / "ca.crt").write_bytes(to_pem(authority.certificate))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("hosts", nargs="*", help="names besides localhost and 127.0.0.1")
    arguments = parser.parse_args()
    write_certificates(arguments.folder, *arguments.hosts)
    print(f"wrote ca.crt, tls.crt and tls.key to {arguments.folder}")
