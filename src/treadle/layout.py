"""The files of a run folder."""

CONFIG = "config.yaml"
ENVIRONMENT = "run.json"
METRICS = "metrics.jsonl"
TIMELINE = "timeline.jsonl"
WEIGHTS = "model.safetensors"
ABOUT_WEIGHTS = "model.json"
