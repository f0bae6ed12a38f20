"""Real Ray runs in tests, inside a network namespace that has an address of its own and no route out."""

import shutil
import subprocess

import pytest

ADDRESSES = ("10.77.0.1", "10.77.0.2")
_SET_UP = "ip link set lo up && ip link add ve0 type veth peer name ve1 && " + " && ".join(
    f"ip address add {address}/24 dev {name} && ip link set {name} up"
    for address, name in zip(ADDRESSES, ("ve0", "ve1"), strict=True)
)


def isolated(*command):
    prefix = ["unshare", "--net", "--map-root-user", "sh", "-c", f'{_SET_UP} && exec "$@"', "sh"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("cannot make a network namespace here")
    return [*prefix, *map(str, command)]
