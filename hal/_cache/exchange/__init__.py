"""The pool's ends of `hal.transfer`: sequences that leave it, and sequences that arrive."""
