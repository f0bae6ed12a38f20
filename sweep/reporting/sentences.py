"""The decision in plain words, for the terminal, the report and MLflow alike."""

import math
from collections.abc import Mapping

from keepline.quantities import flops, percent, short
from keepline.sweep.forecasting.decision import Check, Decision, Gain
from keepline.sweep.forecasting.outlook import Outlook
from keepline.sweep.method.arms import NO_FILTER, SAME_REPEATS, Arm, named
from keepline.sweep.method.budget import Budget

RIVALS_NAMED = 2
NOT_PICKED = (
    " It is not picked, because the best of several often leads by luck, and the runs do not yet rule that out."
)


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


def action(arm: str) -> str:
    if not arm.startswith(NO_FILTER):
        return f"Keep {arm}"
    return "Do not filter" + arm.removeprefix(NO_FILTER).replace(" dedup", ", with dedup").replace(
        ", annealed", ", but anneal"
    ).replace(", upsampled", ", but upsample")


def _advice(pick: Arm, budget: Budget) -> str:
    epochs = epochs_text(pick.epochs)
    name, source = max(pick.sources.items(), key=lambda one: one[1].epochs, default=("", None))
    most = (
        f"; the most repeated source, {name}, gets {epochs_text(source.epochs)}" if source and pick.plan.weights else ""
    )
    copies = f"; with near-copies, a typical text comes up {repeats_text(pick)} times" * pick.has_copies
    return (
        f"{action(pick.id)}. That leaves {percent(pick.share)} of the tokens ({short(pick.unique_tokens)}), "
        f"or {epochs} epoch{'s' * (epochs != '1')} in a run of {short(budget.tokens)}{most}{copies}."
    )


def _expectation(decision: Decision, target: str) -> list[str]:
    if not decision.trajectory:
        return []
    shown = next(one for one in decision.arms if one.arm.id == decision.trajectory.arm)
    subject = "it" if shown.arm == decision.pick else f"the best alternative, {named(shown.arm.id)},"
    real, largest = decision.is_real and shown.params == decision.rung.params, short(decision.rung.params)
    measured = f"measured {gain_text(shown.proxy_gain)}" if shown.was_compared else "compared it only with other cuts"
    those = "their compute" if shown.params == decision.rung.params else f"the compute of the largest, of {largest}"
    held_back = shown.arm != decision.pick and shown.allowed and shown.relative_gain.value > 0
    return [
        f"In the real run, expect {subject} to gain {gain_text(shown.gain, decision.unit)} over "
        f"{named(decision.reference)} on {target}: {loss_text(shown.relative_gain.value)} of the loss."
        + NOT_PICKED
        * held_back,
        f"{'Runs of the real size' if real else f'Test models of {short(shown.params)} parameters'} {measured}"
        + f"; the real run takes {short(decision.beyond)} times {those}" * (not decision.is_real)
        + ".",
    ]


def _verdict(decision: Decision) -> list[str]:
    bound = loss_text(max(decision.regret_bound, 1e-4))  # never "at most 0.00%"
    tolerance = f"your tolerance of {100 * decision.tolerance:g}%"
    if decision.verdict == "clear":
        return ["The verdict is clear: nine times in ten, no other cut tried does better in the real run."]
    risk = f"Nine times in ten this choice gives up at most {bound} of the loss to the best cut"
    if decision.verdict == "tie":
        names = [named(name) for name in decision.tied if name != decision.pick.id]
        rivals = _listed(names) if len(names) <= RIVALS_NAMED else f"{len(names)} other cuts"
        return [f"The verdict is a tie with {rivals}. {risk}, which is within {tolerance}."]
    just = "just " * (decision.regret_bound < 1.05 * decision.tolerance)
    over = [f"{risk}, which is {just}over {tolerance}."] * (decision.regret_bound > decision.tolerance)
    return [f"The verdict is unresolved: {'; '.join(decision.doubts)}.", *over]


def _room(decision: Decision) -> list[str]:
    low, high = decision.safe_shares
    return [f"Cuts that keep {percent(low)} to {percent(high)} are forecast to do about as well as the best."] * (
        low < high
    )


def _passed_over(decision: Decision) -> list[str]:
    own = next(one for one in decision.arms if one.arm == decision.pick)
    better, said = [one for one in decision.arms if one.gain.value > own.gain.value], []
    if barred := [named(one.arm.id) for one in better if not one.allowed]:
        said.append(f"Passed over for losing more than an evaluation's max_loss: {_listed(barred)}.")
    leads = (one.relative_gain.value - own.relative_gain.value for one in better if one.allowed)
    if decision.pick.id != decision.reference and max(leads, default=0) > decision.tolerance:
        said.append("Another cut is forecast to do better." + NOT_PICKED)
    return said


def _what_next(decision: Decision) -> list[str]:
    if decision.verdict != "unresolved":
        return []
    if not decision.decided_by:
        return ["Next, judge by a loss, such as bits per byte on the right answers, which small models can tell apart."]
    if not (run := decision.next_run):
        return ["No run that costs less than the real one would narrow this much, so take the pick."]
    return [
        f"To be surer, train {_listed(list(map(named, run.arms)))} with {short(run.params)} parameters on "
        f"{short(run.tokens)} tokens, {run.seeds} seed{'s' * (run.seeds > 1)} each ({flops(run.flops)} FLOPs). "
        f"That should bring {loss_text(decision.regret_bound)} down to {loss_text(run.regret_bound)}."
    ]


def about_outlook(outlook: Outlook) -> list[str]:
    """What an allowance can give, before it is spent."""
    tolerance = f"your tolerance of {100 * outlook.tolerance:g}%"
    said = (
        f"The forecast of a cut's gain should then be good to {loss_text(outlook.half_width)} of the loss either way, "
        f"and a close call between two cuts should cost at most {loss_text(outlook.regret_bound)}"
    )
    if outlook.regret_bound <= outlook.tolerance:
        return [f"{said}, which is within {tolerance}."]
    if outlook.flops_needed is None:
        return [f"{said}.", f"No sweep that costs less than the real run brings a close call within {tolerance}."]
    return [f"{said}.", f"To bring a close call within {tolerance}, set sweep.flops to {flops(outlook.flops_needed)}."]


def _extras(decision: Decision) -> list[str]:
    """What came of each kind of plan that adds something to a flat cut."""
    plan, said = decision.pick.plan, []
    for extra, chosen, what, instead in (
        ("upsample", bool(plan.bands), "drawing better text more often", "drawing it all evenly"),
        ("rewrite", plan.rewrites, "rewriting what the cut drops", "repeating or loosening it"),
        ("anneal", bool(plan.anneal), "a stricter cut for the anneal", "the same text throughout"),
    ):
        if tried := [one for one in decision.arms if one.arm.plan.extra == extra]:
            best = decision.pick if chosen else max(tried, key=lambda one: one.gain.value).arm
            needs = f" It needs {short(best.rewritten_tokens)} tokens rewritten for the real run." * (
                extra == "rewrite"
            )
            said.append(f"{what.capitalize()} {'clearly beat' if chosen else 'did not clearly beat'} {instead}.{needs}")
    return said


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
        return f"Against a random filter that keeps as much, {check.arm} gains {gain}: {finding}."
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
            said.append(f"The evaluations disagree: {one.name}{watched} prefers {named(one.winner)}.")
    return said


def answer(decision: Decision, budget: Budget, files: Mapping[str, str]) -> list[str]:
    """What to do, what to expect, how sure that is, and what next. `files` gives each evaluation's file."""
    target = _listed([f"{name} ({files[name]})" if files.get(name) else name for name in decision.decided_by])
    expected = _expectation(decision, target) if target else []
    return [_advice(decision.pick, budget), *expected, *_verdict(decision), *_room(decision), *_what_next(decision)]


def remarks(decision: Decision) -> list[str]:
    checks = [_check(check, decision.unit) for check in decision.checks]
    diverged = [f"{decision.diverged} trials diverged and were left out."] * bool(decision.diverged)
    return [*_passed_over(decision), *_extras(decision), *_suite(decision), *checks, *diverged, *decision.notes]
