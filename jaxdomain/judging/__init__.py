"""Judging a finished model: a backtest, and what its report shares with that of a run."""
