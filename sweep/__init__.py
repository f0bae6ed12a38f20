"""Budget, plan, trials, decision, tracking and report."""
