"""Which addresses the server and the monitor answer on. A wildcard is opened only in a network namespace of its own."""

import json
import subprocess
import sys

import pytest
import yaml

from devcluster import ROOT
from devcluster.release import CHART

pytestmark = pytest.mark.programs

CHARTS_HOST = yaml.safe_load((CHART / "values.yaml").read_text())["host"]
IN_A_NEW_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]

SWITCH_IPV6_OFF = """
with open("/proc/sys/net/ipv6/conf/all/disable_ipv6", "w") as setting:
    setting.write("1")
"""
# What a kernel does that was booted with ipv6.disable=1. No namespace can be made to do that.
REFUSE_IPV6_SOCKETS = """
import errno, socket, sys
def refuse(event, arguments):
    if event == "socket.__new__" and arguments[1] == socket.AF_INET6:
        raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")
sys.addaudithook(refuse)
"""
LIST_ADDRESSES = """
import contextlib, json, socket, sys
from webhook.server.http import listen
listener, reached = listen(sys.argv[1], 9443), []
for address in ("127.0.0.1", "::1"):
    with contextlib.suppress(OSError), socket.create_connection((address, 9443), timeout=30):
        reached.append(address)
print(json.dumps(reached))
"""


@pytest.mark.parametrize(
    ("node", "host", "addresses"),
    [
        ("", CHARTS_HOST, ["127.0.0.1", "::1"]),
        (SWITCH_IPV6_OFF, CHARTS_HOST, ["127.0.0.1"]),
        (REFUSE_IPV6_SOCKETS, CHARTS_HOST, ["127.0.0.1"]),
        ("", "0.0.0.0", ["127.0.0.1"]),
    ],
    ids=["both families", "IPv6 switched off", "no IPv6 in the kernel", "IPv4 by choice"],
)
def test_it_listens_on_each_family_that_the_node_has(node, host, addresses):
    check = [*IN_A_NEW_NETWORK, "test", "-w", "/proc/sys/net/ipv6/conf/all/disable_ipv6"]
    if sys.platform != "linux" or subprocess.run(check, capture_output=True).returncode:
        pytest.skip("this machine can't make a network namespace with IPv6")
    command = [*IN_A_NEW_NETWORK, sys.executable, "-c", node + LIST_ADDRESSES, host]
    assert json.loads(subprocess.check_output(command, cwd=ROOT)) == addresses
