"""A runner whose trials are drawn from known means, to run the real search and decision thousands of times."""

import numpy as np

from keepline.rules import Cut, Rule
from keepline.sweep.forecasting.decision import decide
from keepline.sweep.forecasting.forecast import Question
from keepline.sweep.forecasting.search import Search
from keepline.sweep.method.arms import Arm
from keepline.sweep.method.budget import Budget
from keepline.sweep.method.ladder import SweepSettings, choose_ladder
from keepline.sweep.method.suite import Evaluation, Suite
from keepline.sweep.method.trials import Result
from keepline.trainers.recipe import Recipe
from keepline.trainers.shapes import GRID

# In bits per byte: what a seed adds to every arm, and to each on its own. Proxies of web text show 0.005 to 0.015.
SHARED_NOISE, OWN_NOISE = 0.01, 0.01
# About 16 times the compute of the proxies that `ALLOWANCE` buys.
BUDGET, ALLOWANCE = Budget(2_500_000, 50_000_000, 7.5e14), 1e15
SUITE = Suite([Evaluation("news", "text", "bits_per_byte", False)], {"news": 1.0})


def arm_of(share, pool=1e13, budget=BUDGET):
    name, rule = ("no-filter", Rule()) if share == 1 else (f"keep {share:.3g}", Rule(Cut("score", high=share)))
    return Arm(name, rule, share, 1, 1, round(share * pool), budget.tokens / (share * pool), 1)


class SimulatedRunner:
    """`mean(trial)` is the truth."""

    def __init__(self, mean, pool, seed, refine=False, noise=OWN_NOISE, budget=BUDGET, rounds=None):
        self.budget, self.rounds = budget, [] if rounds is None else rounds
        self.mean, self.pool, self.seed, self.refine, self.noise = mean, pool, seed, refine, noise
        self.generator = np.random.default_rng(seed)

    def train(self, trials):
        self.rounds.append(trials)
        results = []
        for trial in trials:
            luck = np.random.default_rng([self.seed, trial.seed, trial.rung.params]).normal(0, SHARED_NOISE)
            value = self.mean(trial) + luck + self.generator.normal(0, self.noise)
            diverged = bool(np.isnan(value))
            metrics = {} if diverged else {"news": {"bits_per_byte": value}}
            results.append(Result(trial, metrics, trial.rung.tokens, trial.unique_tokens, diverged))
        return results

    def available_tokens(self, trial):
        return np.inf

    def at_share(self, like, share, known):
        return arm_of(share, self.pool, self.budget) if self.refine and like.rule.cut else None

    def control(self, like):
        return Arm("random", Rule(Cut("control", high=0.5)), like.share, 1, 1, like.unique_tokens, like.epochs, 1)


def study(
    mean,
    seed=0,
    pool=1e13,
    shares=(1, 0.85, 0.7, 0.5, 0.3),
    refine=False,
    noise=OWN_NOISE,
    budget=BUDGET,
    rounds=None,
    **settings,
):
    sweep = SweepSettings.model_validate({"map": False, "flops": ALLOWANCE} | settings)
    arms = [arm_of(share, pool, budget) for share in shares]
    ladder = choose_ladder(budget, len(arms), sweep, Recipe(), GRID, 0)
    question = Question(SUITE, ladder, budget, tolerance=sweep.tolerance)
    runner = SimulatedRunner(mean, pool, seed, refine, noise, budget, rounds)
    results = Search(arms, question, sweep, runner, few_rounds=rounds is not None).run()
    return decide(results, question), results, question
