"""The code behind `specjax convert`. Only that command and the format in docs/checkpoints.md are public."""
