"""`specjax convert`. The public surface is that command and the format in docs/checkpoints.md."""
