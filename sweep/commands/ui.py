"""`keepline ui`: run MLflow's server until the user stops it."""

import os
import signal
import socket
import subprocess
import tempfile
import time

from keepline.errors import InputError, log
from keepline.sweep.config.settings import Config
from keepline.sweep.reporting.mlflow_store import ui_command


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def serve(config: Config, port: int) -> None:
    command, settings, pages = ui_command(config, port)
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on port {port} ({error}); choose another with --port") from None
    log.info("Starting MLflow")
    with (
        tempfile.TemporaryFile("w+") as output,
        subprocess.Popen(
            command, env=os.environ | settings, stdout=output, stderr=output, start_new_session=True
        ) as server,
    ):
        try:
            while server.poll() is None and not _is_listening(port):
                time.sleep(0.2)
            if server.poll() is None:
                links = (f"{shown}: http://127.0.0.1:{port}/{page}" for shown, page in pages.items())
                # Not through the log, which hides all that follows a # or ? in a URL.
                print(*links, "Ctrl-C stops it.", sep="\n", flush=True)
            if server.wait():
                output.seek(0)
                raise OSError(f"MLflow's server stopped: {output.read()[-500:].strip()}")
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGTERM)  # the server has workers of its own
