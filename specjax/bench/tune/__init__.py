"""`specjax tune`: the contenders, their timing, the choice among them, and the report."""
