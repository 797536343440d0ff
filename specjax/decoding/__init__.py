"""The round, as pure functions of the device's state. Nothing here waits for the host or names a method.

Array shapes use these letters: S for request slots, T for the tokens of a pass, R for rows of logits, N for
drafts and V for the vocabulary. A block is a request's last token together with its drafts.
"""
