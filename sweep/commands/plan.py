"""`keepline plan` and `keepline map`: what the corpus allows, and what the study knows. Neither trains."""

from keepline.errors import InputError
from keepline.sweep.commands.session import Session
from keepline.sweep.forecasting.budget_map import BudgetMap
from keepline.sweep.planning.plan import Plan
from keepline.sweep.study.basis import MAP


def plan_study(session: Session) -> Plan:
    return session.publish(*session.plan())[0]


def stored_map(session: Session) -> BudgetMap:
    if not (answers := session.plan()[0].answers).last_map:
        raise InputError(f"{session.study.out} holds no budget map; `keepline run` makes one, given enough sweep.flops")
    answers.require(MAP)
    return answers.last_map
