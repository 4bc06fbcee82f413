"""The names of what a run keeps in its folder."""

SETTINGS = "settings.json"
PREPARED = "prepared"
TOKENS = "tokens"
CHECKPOINTS = "checkpoints"
PRETRAINED = "pretrained"
MODEL = "model"
PREDICTIONS = "predictions.parquet"
REPORT = "report.html"
METRICS = "metrics.json"

BASE_FILE = "base.txt"
"""In a checkpoint that lacks the Transformer's weights: the `weights_digest` of those that it was trained on."""
