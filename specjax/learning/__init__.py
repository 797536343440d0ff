"""A drafter that learns from the traffic that it serves.

`capture` takes answers from the engine's rounds, and `store` keeps them in the `learn_dir`, whose versions of
the drafter are in the care of `folder`. An attempt to learn runs in a child process (`process`, `attempt`),
which trains (`fine_tuning`) and then compares the two drafters (`gate`). `learner` ties these together,
`starting` sets it up, and `background` drives it in a server.
"""
