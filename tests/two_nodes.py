"""Run inside `isolated`: two Ray nodes plan on a shared folder, then sweep on S3 alone, and one is lost midway."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from isolation import ADDRESSES, s3_server

import keepline
from keepline.sweep.config.loading import load_config
from keepline.sweep.execution.ray_backend import RayBackend


def start_node(name, hidden, *options):
    """The node cannot see the folder `hidden`."""
    common = ["--block", "--num-cpus=1", "--object-store-memory=80000000"]
    hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o ro none "$0" && exec "$@"', hidden]
    command = [*hiding, sys.executable, "-m", "ray.scripts.scripts", "start", *common, *options]
    return psutil.Popen(command, env=os.environ | {"NODE_NAME": name}, stdout=subprocess.DEVNULL)


def kill(node):
    for process in [*node.children(recursive=True), node] if node.is_running() else []:
        process.kill()


def check_scheduling(config, head, storage):
    with RayBackend(load_config(config, [f"ray.address={head}"]), storage) as ray:
        placed = ray.scan(lambda _: (os.environ["NODE_NAME"], os.environ["CUDA_VISIBLE_DEVICES"]), [0, 1, 2], 0, True)
        assert set(placed) == {("other", "0")}
        with pytest.raises(OSError, match=r"^\[Errno 28\] No space left on device"):
            list(ray.map(lambda _: Path("/dev/full").write_text("x"), [0]))


def main(config, scratch, s3):
    head, folder = f"{ADDRESSES[0]}:6379", Path(config).parent
    (out := folder / "study").mkdir()
    options = ["--head", f"--node-ip-address={ADDRESSES[0]}", "--include-dashboard=false", f"--temp-dir={scratch}"]
    nodes = [start_node("head", out, *options)]
    try:
        # Ray schedules by the GPUs that a node declares, whether or not it has them.
        nodes.append(start_node("other", out, f"--address={head}", f"--node-ip-address={ADDRESSES[1]}", "--num-gpus=1"))
        while sum(child.name() == "raylet" for node in nodes for child in node.children()) < 2:
            assert all(node.poll() is None for node in nodes)
            time.sleep(0.5)

        def lose_a_node():
            log = Path(os.environ["TRAINER_LOG"])
            while not log.exists() or "other" not in log.read_text():
                time.sleep(0.1)
            time.sleep(0.5)
            kill(nodes[1])

        keepline.plan(config, f"ray.address={head}", "out=shared")
        check_scheduling(config, head, out)

        for file in (folder / "data").iterdir():
            s3.upload_file(str(file), "bucket", f"data/{file.name}")
        on_s3 = [
            f"ray.address={head}",
            "ray.gpus_per_trial=0",
            "corpus.path=s3://bucket/data",
            "storage=s3://bucket/study",
        ]
        threading.Thread(target=lose_a_node, daemon=True).start()
        keepline.run(config, *on_s3)
        keepline.export(config, *on_s3)
        assert json.load(s3.get_object(Bucket="bucket", Key="study/export/manifest.json")["Body"])["records"] == 300
    finally:
        for node in nodes:
            kill(node)


if __name__ == "__main__":
    with s3_server(os.environ.__setitem__) as client:
        main(*sys.argv[1:], client)
