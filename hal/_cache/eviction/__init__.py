"""Per-head eviction (KV-Compress, arXiv 2410.00161): what to score, what to keep and where it moves."""
