"""The decision in plain words, for the terminal, the report and MLflow alike."""

import math
from collections.abc import Mapping

from keepline.quantities import flops, percent, short
from keepline.sweep.method.arms import SAME_REPEATS, Arm
from keepline.sweep.method.budget import Budget
from keepline.sweep.method.decision import Check, Decision, Gain
from keepline.sweep.method.outlook import Outlook


def _listed(names: list[str]) -> str:
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)


def epochs_text(epochs: float) -> str:
    return f"{epochs:,.0f}" if epochs >= 100 else f"{epochs:.{2 if epochs < 1 else 3}g}"


def repeats_text(arm: Arm) -> str:
    """With its 95% interval, where a sample leaves it in doubt."""
    low, high = (arm.repeats_at(arm.epochs, end) for end in (arm.copies.low, arm.copies.high))
    return epochs_text(arm.repeats) + f" ({epochs_text(low)} to {epochs_text(high)})" * (high > SAME_REPEATS * low)


def gain_text(gain: Gain, unit: str = "") -> str:
    scale = abs(gain.value) if gain.high is None or gain.low is None else (gain.high - gain.low) or abs(gain.value)
    digits = max(3, min(6, 1 - math.floor(math.log10(scale or 1))))
    interval = (
        "too few seeds for an interval"
        if gain.low is None
        else f"95% interval {gain.low:.{digits}f} to {gain.high:.{digits}f}"
    )
    return f"{gain.value:.{digits}f}{' ' if unit else ''}{unit} ({interval})"


def loss_text(share: float) -> str:
    """A share of the loss, with the digits that a tolerance is compared by."""
    return f"{100 * share:.{2 if abs(share) < 0.01 else 1}f}%"


def relative_text(gain: Gain) -> str:
    return f"{loss_text(gain.value)} ({loss_text(gain.low or 0)} to {loss_text(gain.high or 0)})"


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
    ) + f" With near-copies, it meets a typical text {epochs_text(pick.repeats)} times." * pick.has_copies


def _expectation(decision: Decision, target: str) -> list[str]:
    filters = [one for one in decision.arms if one.arm.id != decision.reference]
    if not filters:
        return []
    picked = [one for one in filters if one.arm == decision.pick]
    shown = max(picked or filters, key=lambda one: (one.allowed, one.gain.value))
    subject = "it" if picked else f"the best alternative, {shown.arm.id},"
    said = [
        f"In the real run, expect {subject} to gain {gain_text(shown.gain, decision.unit)} over {decision.reference} "
        f"on {target}, or {loss_text(shown.relative_gain.value)} of the loss."
    ]
    size = f"{short(decision.rung.params)} parameters on {short(decision.rung.tokens)} tokens"
    measured = gain_text(shown.proxy_gain) + f" at {short(shown.params)}" * (shown.params != decision.rung.params)
    if decision.is_real:
        return [*said, f"Trials at the real budget, {size}, measured {measured}."]
    beyond = f"the real run takes {short(decision.beyond)} times their compute"
    return [*said, f"Proxies of {size} measured {measured}; {beyond}."]


def _verdict(decision: Decision) -> list[str]:
    bound, tolerance = loss_text(decision.regret_bound), f"{100 * decision.tolerance:g}%"
    if decision.verdict == "clear":
        return ["The verdict is clear: nine times in ten, no other candidate does better in the real run."]
    risk = f"Nine times in ten the pick loses at most {bound} of the loss to the best candidate"
    if decision.verdict == "tie":
        rivals = _listed([name for name in decision.tied if name != decision.pick.id])
        return [f"The verdict is a tie with {rivals}. {risk}, within the tolerance of {tolerance}."]
    said = [f"The verdict is unresolved, limited by {decision.limited_by}: {'; '.join(decision.doubts)}."]
    if decision.regret_bound > decision.tolerance:
        said.append(f"{risk}, and the tolerance is {tolerance}.")
    return said


def _room(decision: Decision) -> list[str]:
    low, high = decision.safe_shares
    said = [f"Cuts that keep {percent(low)} to {percent(high)} are forecast within tolerance of the best."] * (
        low < high
    )
    own = next(one for one in decision.arms if one.arm == decision.pick)
    better = [one for one in decision.arms if one.gain.value > own.gain.value]
    if barred := [one.arm.id for one in better if not one.allowed]:
        said.append(f"Passed over for losing more than an evaluation's max_loss: {_listed(barred)}.")
    if any(one.allowed and one.relative_gain.value - own.relative_gain.value > decision.tolerance for one in better):
        said.append("Another arm is forecast to do better, but the trials do not yet show that its lead is not luck.")
    return said


def _what_next(decision: Decision) -> list[str]:
    if decision.verdict != "unresolved":
        return []
    if not decision.decided_by:
        return ["Next, judge by a loss, such as bits per byte on the right answers, which small models can tell apart."]
    if not (run := decision.next_run):
        return ["No run that costs less than the real one would narrow this much, so take the pick."]
    return [
        f"Next, train {_listed(run.arms)} with {short(run.params)} parameters on {short(run.tokens)} tokens, "
        f"{run.seeds} new seed{'s' * (run.seeds > 1)} each: {flops(run.flops)} FLOPs. "
        f"Expect a bound of {loss_text(run.regret_bound)} from it."
    ]


def about_outlook(outlook: Outlook) -> list[str]:
    """What an allowance can give, before it is spent."""
    tolerance = f"the tolerance of {100 * outlook.tolerance:g}%"
    said = (
        f"At this distance, expect each filter's gain to within {loss_text(outlook.half_width)} of the loss either "
        f"way, and a close call between two cuts to cost at most {loss_text(outlook.regret_bound)}"
    )
    if outlook.regret_bound <= outlook.tolerance:
        return [f"{said}, which is within {tolerance}."]
    if outlook.flops_needed is None:
        return [f"{said}.", f"No sweep that costs less than the real run brings a close call within {tolerance}."]
    return [f"{said}.", f"To bring a close call within {tolerance}, set sweep.flops to {flops(outlook.flops_needed)}."]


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
        *(_expectation(decision, target) if decision.decided_by else []),
        *_verdict(decision),
        *_room(decision),
        *_what_next(decision),
        *_suite(decision),
        *(_check(check, decision.unit) for check in decision.checks),
        *diverged,
        *decision.notes,
    ]
