"""The decision in plain words, for the terminal, the report and MLflow alike."""

import math
from collections.abc import Mapping

from keepline.quantities import flops, percent, short
from keepline.sweep.method.arms import Arm, keeps_most
from keepline.sweep.method.budget import Budget
from keepline.sweep.method.decision import Check, Decision, Gain


def _listed(names: list[str]) -> str:
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)


def epochs_text(epochs: float) -> str:
    return f"{epochs:,.0f}" if epochs >= 100 else f"{epochs:.{2 if epochs < 1 else 3}g}"


def gain_text(gain: Gain, unit: str = "") -> str:
    scale = abs(gain.value) if gain.high is None or gain.low is None else (gain.high - gain.low) or abs(gain.value)
    digits = max(3, min(6, 1 - math.floor(math.log10(scale or 1))))
    interval = (
        "too few seeds for an interval"
        if gain.low is None
        else f"95% interval {gain.low:.{digits}f} to {gain.high:.{digits}f}"
    )
    return f"{gain.value:.{digits}f}{' ' if unit else ''}{unit} ({interval})"


def _advice(pick: Arm, budget: Budget) -> str:
    epochs = epochs_text(pick.epochs)
    action = (
        f"Keep {pick.id}"
        if pick.rule.cut
        else "Do not filter" + pick.id.removeprefix("no-filter").replace(" dedup", ", with dedup")
    )
    return (
        f"{action}: that is {percent(pick.share)} of the tokens, {short(pick.unique_tokens)} in all, "
        f"and {epochs} epoch{'s' * (epochs != '1')} for a budget of {short(budget.tokens)}."
    )


def _evidence(decision: Decision, target: str) -> str:
    if decision.pick.id != decision.reference:
        return f"On {target} it gains {gain_text(decision.gain, decision.unit)} over {decision.reference}."
    others = [one for one in decision.arms if one.arm.id != decision.reference and one.params == decision.rung.params]
    if not others:
        return f"On {target} every filter was clearly worse on the smaller proxy already."
    best = min(others, key=lambda one: one.score)
    return f"On {target} the best alternative, {best.arm.id}, gains {gain_text(best.gain, decision.unit)}."


def _verdict(decision: Decision, budget: Budget) -> list[str]:
    if decision.verdict == "clear":
        return ["The verdict is clear: it beats every other arm."]
    tie = f"the runs cannot tell {_listed(decision.tied)} apart"
    if (
        keeps_most([one.arm for one in decision.arms if one.arm.id in decision.tied] or [decision.pick])
        == decision.pick
    ):
        tie += ", so the one that keeps the most is named"
    if decision.verdict == "tie":
        return [f"The verdict is a tie: {tie}. More seeds or larger proxies may separate them."]
    said = [f"The verdict is unresolved: {'; '.join(decision.doubts)}."]
    said += [f"{tie[0].upper()}{tie[1:]}."] if decision.tied else []
    if run := decision.next_run:
        size = f"{short(run.params)} parameters on {short(run.tokens)} tokens"
        cost = f"{run.seeds} seeds each: {flops(run.flops)} FLOPs"
        if run.flops > budget.flops:
            cost += ", which is more than the real run itself"
        said.append(f"To settle it, train {_listed(run.arms)} with {size}, {cost}.")
    return said


def _price_of_tie(decision: Decision) -> list[str]:
    if decision.leader == decision.pick.id or not decision.pick.rule.cut:  # then it is "the best alternative"
        return []
    return [
        f"The best mean is that of {decision.leader}, ahead by {gain_text(decision.lead, decision.unit)}: "
        "too little to be worth the text that it drops."
    ]


def _reach(decision: Decision) -> str:
    size = f"{short(decision.rung.params)} parameters on {short(decision.rung.tokens)} tokens"
    if decision.is_real:
        return f"The trials ran at the real budget, {size}."
    return f"The largest proxy was {size}; the real run takes {short(decision.beyond)} times its compute."


def _check(check: Check, unit: str) -> str:
    gain = gain_text(check.gain, unit)
    better, worse = (check.gain.low or 0) > 0, (check.gain.high or 0) < 0
    if check.kind == "control":
        finding = (
            "the score matters"
            if better
            else "the score does harm"
            if worse
            else "the score has not been shown to matter"
        )
        return f"Against a random filter of the same yield, {check.arm} gains {gain}: {finding}."
    if check.kind == "curriculum":
        finding = "not worth it" if better else "worth it" if worse else "no clear difference"
        return f"Against training on its discards first, {check.arm} alone gains {gain}: {finding}."
    finding = (
        "the pick does not hold"
        if worse
        else "the pick holds"
        if check.gain.value >= 0
        else "the pick is not clearly beaten"
    )
    return f"At the other weight decay, {check.arm} gains {gain} over {check.rival}: {finding}."


def _suite(decision: Decision) -> list[str]:
    said = []
    for one in decision.evaluations:
        if one.at_chance:
            said.append(f"{one.name} is at chance level for these models, so it cannot decide.")
        elif one.beats_pick:
            watched = "" if one.weight else ", which is only watched,"
            said.append(f"The evaluations disagree: {one.name}{watched} prefers {one.winner}.")
    return said


def summarise(decision: Decision, budget: Budget, files: Mapping[str, str]) -> list[str]:
    """`files` gives the file that each evaluation came from."""
    target = (
        _listed([f"{name} ({files[name]})" if files.get(name) else name for name in decision.decided_by]) or "nothing"
    )
    diverged = [f"{decision.diverged} trials diverged and were left out."] if decision.diverged else []
    return [
        _advice(decision.pick, budget),
        *([_evidence(decision, target)] if decision.decided_by else []),
        *_verdict(decision, budget),
        *_price_of_tie(decision),
        _reach(decision),
        *_suite(decision),
        *(_check(check, decision.unit) for check in decision.checks),
        *diverged,
        *decision.notes,
    ]
