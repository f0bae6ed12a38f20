"""Nothing of a trainer's command but its program reaches a log or a message."""

import sys

import pytest

from keepline import InputError
from keepline.sweep.execution import custom_trainer

ARGUMENTS = ("--key=FAKE1", "FAKE2", "-pFAKE3", "https://me:FAKE4@host/x", "Bearer FAKE5", "{seed}FAKE6", "pw")
ECHO = """import re, sys
print(sys.argv, *re.findall(r"FAKE.", str(sys.argv)), "out of memory", sep="\\n", file=sys.stderr)
sys.exit(3)
"""


def failure(command, folder):
    trial = {"folder": str(folder), "seed": 7}
    with pytest.raises(InputError) as caught:
        custom_trainer._run_command(command, str(folder), trial, folder / "stderr.log")
    return str(caught.value), "".join(file.read_text() for file in folder.glob("stderr.log"))


def test_arguments_that_a_command_echoes_are_masked(tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    message, log = failure((sys.executable, "echo.py", *ARGUMENTS), tmp_path)
    assert "status 3" in message and "out of memory" in log
    assert "FAKE" not in message + log and "pw" not in log


@pytest.mark.parametrize(("first", "shown"), [("./absent --key FAKE", "absent"), ("KEY=FAKE", "its program")])
def test_a_command_that_cannot_start_is_named_by_its_program(tmp_path, first, shown):
    message, _ = failure((first, *ARGUMENTS), tmp_path)
    assert f"cannot start {shown} (" in message and "FAKE" not in message
