"""Reading, writing and identifying drafter checkpoints in the layout of each publisher."""
