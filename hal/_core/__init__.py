"""Specs, fields, formats, layers and batches: the plain data that every other package shares.

To add a format:

1. Add its record to `FORMATS`. Specs, sizes, the pool, transfers, the store, the command line and `reference` follow.
2. Write its clause in the contract, and give the suite its own decoding in conformance/_formats.py, with cases and a
   planted fault. If older releases cannot read its rows, give it the next version of the snapshot file.
3. Teach each kernel to read and write it, and add it to that backend's `dtypes`.
4. If an engine lays out its rows as we do, add that engine's name for it, as in hal/vllm/_formats.py.

To add a mask rule:

1. Add the option to `AttentionSpec`, and a capability of the same name in hal/_backend/capabilities.py. Every backend
   then refuses it.
2. If it takes data, check that for each step in step.py, or for each run in hal/_backend/call.py. The latter also needs
   an argument of the compiled operator, in operators.py and traced.py beside it.
3. Write its clause in the contract, and add it to the suite's oracle and cases, with a planted fault.
4. Serve and declare it in `reference`, and then in each kernel. The samples in backends/_proof must switch it on.
5. If it needs keys in order, or makes a prefix's keys depend on more than its tokens, say so in the pool's
   `needs_positions` or `require_keys_follow_from_tokens`.
"""
