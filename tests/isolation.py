"""Real Ray and S3 servers in tests, kept on loopback or in a network namespace that has no route out."""

import shutil
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer

import psutil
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


@contextmanager
def s3_server(set_variable):
    import boto3
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    login = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "AWS_DEFAULT_REGION": "us-east-1"}
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    for name, value in (login | {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}).items():
        set_variable(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    try:
        client = boto3.client("s3")
        client.create_bucket(Bucket="bucket")
        yield client
    finally:
        server.stop()


def _running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def survivors(children, seconds):
    """Those of a stopped command's processes that are still there after a wait. They are ended."""
    deadline = time.monotonic() + seconds
    while (alive := list(filter(_running, children))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in alive:
        process.kill()
    return alive


@contextmanager
def http_server(handler):
    """The URL of a server on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
