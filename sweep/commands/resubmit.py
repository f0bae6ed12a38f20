"""`keepline resubmit`: queue a waiting trial again, when its job was lost."""

from collections.abc import Sequence

from keepline.sweep.commands.session import Session
from keepline.sweep.execution.elsewhere import Elsewhere


def resubmit_trials(names: Sequence[str], session: Session) -> None:
    Elsewhere(session.study.files.pending, session.config.trainer.submit, session.config.base).resubmit(names)
