import os
import subprocess
import sys

INTERRUPTED_AT_ONCE = """
import os, signal, sys
if any("popen_loky" in word for word in sys.orig_argv):
    os.kill(os.getpid(), signal.SIGINT)
"""
HELPED = """
import os, time
from keepline.workers import _shared

def task(_):
    time.sleep(0.05)
    return os.getpid()

print(any(pid != os.getpid() for pid in _shared(task, range(200), 1)), flush=True)
"""


def test_a_helper_leaves_ctrl_c_to_the_command_even_as_it_starts(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(INTERRUPTED_AT_ONCE)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", HELPED], env=environment, capture_output=True, text=True, timeout=60)
    assert done.stdout == "True\n" and "Traceback" not in done.stderr
