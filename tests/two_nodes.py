"""Run inside `isolated`: start two Ray nodes, plan and sweep on them, and lose one in mid-sweep."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
from isolation import ADDRESSES

import keepline


def start_node(name, *options):
    common = ["--block", "--num-cpus=1", "--object-store-memory=80000000"]
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", *common, *options]
    return psutil.Popen(command, env=os.environ | {"NODE_NAME": name}, stdout=subprocess.DEVNULL)


def kill(node):
    for process in [*node.children(recursive=True), node] if node.is_running() else []:
        process.kill()


def main(config, scratch):
    head = f"{ADDRESSES[0]}:6379"
    nodes = [
        start_node(
            "head", "--head", f"--node-ip-address={ADDRESSES[0]}", "--include-dashboard=false", f"--temp-dir={scratch}"
        )
    ]
    try:
        nodes.append(start_node("other", f"--address={head}", f"--node-ip-address={ADDRESSES[1]}"))
        while sum(child.name() == "raylet" for node in nodes for child in node.children()) < 2:
            assert all(node.poll() is None for node in nodes)
            time.sleep(0.5)

        def lose_a_node():
            log = Path(os.environ["TRAINER_LOG"])
            while not log.exists() or "other" not in log.read_text():
                time.sleep(0.1)
            time.sleep(0.5)
            kill(nodes[1])

        threading.Thread(target=lose_a_node, daemon=True).start()
        keepline.run(config, f"ray.address={head}")
        keepline.export(config, f"ray.address={head}")
    finally:
        for node in nodes:
            kill(node)


if __name__ == "__main__":
    main(*sys.argv[1:])
