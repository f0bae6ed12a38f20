"""A plan in plain words, for the terminal and the report."""

from keepline.filtering.readers.shards import Listing
from keepline.quantities import duration, flops, percent, short
from keepline.sweep.config.settings import Config
from keepline.sweep.forecasting.budget_map import Point
from keepline.sweep.method.arms import named
from keepline.sweep.method.budget import SAFE_EPOCHS
from keepline.sweep.planning.plan import Plan
from keepline.sweep.reporting.sentences import about_outlook, epochs_text

SET_ASIDE = {
    "empty": "empty",
    "no_text": "without text",
    "broken": "broken",
    "duplicates": "duplicates",
    "prefiltered": "removed by filter.before",
    "overlap": "that overlap an evaluation",
}


def about_listing(listing: Listing, listed_in: str) -> list[str]:
    passed = [f"{name} ({reason})" for name, reason in listing.passed_over.items()]
    more = f" and {len(passed) - 5:,} more, which {listed_in} lists" if len(passed) > 5 else ""
    return [f"Passed over: {', '.join(passed[:5])}{more}."] * bool(passed) + list(listing.notes)


def about_recounts(plan: Plan) -> list[str]:
    moved = ", ".join(f"{name} from {old:,} to {new:,}" for name, (old, new) in plan.recounts.items())
    return [
        f"An added evaluation or a newer keepline has changed the unique tokens since the trials ran: {moved}. "
        "The decision rests on the earlier counts; `keepline run` with sweep.search_again=true trains on the new ones."
    ] * bool(moved)


def _overdrawn(plan: Plan) -> list[str]:
    """The sources that a weight repeats too often, each under the loosest cut that does."""
    said = {}
    for arm in sorted((arm for arm in plan.all_arms if arm.plan.weights), key=lambda arm: arm.share):
        for name, one in ((name, one) for name, one in arm.sources.items() if one.epochs > SAFE_EPOCHS):
            weight, under = (
                one.tokens / plan.budget.tokens,
                f"under {named(arm.id)}" if arm.rule.cut else "even with no filter",
            )
            said[name, arm.plan.weights[name]] = (
                f"{name} is repeated too often: a weight of {percent(weight)} means {epochs_text(one.epochs)} epochs "
                f"{under}. Text loses worth after about {SAFE_EPOCHS} epochs, which a weight of "
                f"{percent(weight * SAFE_EPOCHS / one.epochs)} would give."
            )
    return list(said.values())


def about_corpus(config: Config, plan: Plan) -> list[str]:
    counts, corpus, scale = plan.counts, plan.scored.corpus, plan.scale
    files = len({name for shard in corpus.shards for name in shard.names})
    aside = [f"{counts[key]:,} {words}" for key, words in SET_ASIDE.items() if counts[key]]
    said = [
        f"Read {plan.documents:,} records from {files:,} file{'s' * (files != 1)}"
        + (f"; set aside {', '.join(aside)}." if aside else ".")
    ]
    said += about_listing(corpus.listing, "plan.json")
    for settings in (*config.filter.swept, *config.filter.before):
        if missing := counts[f"unscored:{settings.label}"]:
            fate = "keeps them" if settings.missing == "keep" else "leaves them out (missing: keep would not)"
            said.append(f"{missing:,} documents have no {settings.label} score, and every cut on it {fate}.")
    for name, one in (sampled := {name: one for name, one in scale.pools.items() if one.total_tokens}).items():
        said.append(
            f"Unique tokens{f' of {name}' * bool(name)} are scaled up from a sample of "
            f"{short(sum(part.tokens for part in one.raw))} tokens to a pool of {short(one.total_tokens or 0)}, "
            f"{percent(one.unique_share)} of it unique."
        )
    if sampled and {"near", "substring"} & set(config.corpus.dedup):
        said.append("A sample hides most near and partial duplicates, so removing them may leave less than is shown.")
    budget = plan.budget
    said.append(
        f"Budget: {short(budget.params)} parameters on {short(budget.tokens)} tokens, {flops(budget.flops)} FLOPs."
    )
    return said + _overdrawn(plan) + about_recounts(plan)


def about_sweep(plan: Plan) -> list[str]:
    if not (outline := plan.outline):
        return [f"`run` would stop: {plan.obstacle}."]
    ladder, top, arms = outline.ladder, outline.ladder.top, len(outline.first_trials)
    said = [
        f"`run` first trains {arms} small test models, each of {short(top.params)} parameters on "
        f"{short(top.tokens)} tokens: "
        f"{flops(arms * top.flops)} FLOPs."
    ]
    said.append(
        f"It then trains more only where that matters: up to about {flops(outline.likely_flops)} FLOPs in all, "
        f"and never over {flops(ladder.allowance)} (set by sweep.flops or sweep.hours)."
    )
    pace = outline.pace
    device = f"{pace.workers} {'CPU worker' if pace.kind == 'cpu' else pace.name}{'s' * (pace.workers > 1)}"
    basis = "as timed here" if pace.measured else "as a rough guess for the built-in trainer"
    said.append(f"On {device}, that takes about {duration(pace.seconds(outline.likely_flops))}, {basis}.")
    share = outline.likely_flops / plan.budget.flops
    more = f"{share:,.1f} times the real run's compute; lower sweep.flops to spend less"
    said.append(f"It is {more}." if share > 1 else f"It is {percent(share)} of the real run's compute.")
    neediest = max(outline.first_trials, key=lambda trial: trial.unique_tokens / trial.arm.sample_tokens)
    if neediest.unique_tokens > (held := neediest.arm.sample_tokens):
        said.append(
            f"`run` may skip a cut: a test model for {neediest.arm.id} needs {short(neediest.unique_tokens)} "
            f"unique tokens of its own vocabulary, and the sample holds {short(held)} of the study's."
        )
    beyond = f"The real run is {short(plan.budget.flops / ladder.top.flops)} times the compute of a test model."
    return [
        *said,
        "These trials are at the real budget." if ladder.is_real else beyond,
        *about_outlook(outline.outlook),
    ]


def about_point(point: Point) -> str:
    return (
        f"For a run of {short(point.tokens)} tokens, the {'measured' if point.measured else 'forecast'} best is "
        f"{named(point.pick)}. This assumes the study's evaluation, and its tokens per parameter."
    )


def about_map(plan: Plan) -> list[str]:
    return [about_point(plan.from_map)] if plan.from_map else []
