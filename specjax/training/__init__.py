"""Training a drafter on the target's own answers. Each method's `Recipe` says what is special to it."""
