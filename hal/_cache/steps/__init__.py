"""One forward pass over the pool: checking its batch, reserving pages, planning attention, and committing."""
