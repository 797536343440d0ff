"""`specjax tune`, which times speculative configs on a user's prompts and recommends one.

`candidates` loads the engines, `sweep` times them, `choice` picks the winner, and `report` presents it.
"""
