"""Snapshots, in memory and in files. This is the definition of the file format.

A snapshot is a safetensors file. It is written in the earliest version that can hold it. Every version must stay
readable, and tests/transfer keeps a file of each.

Version 1 has this metadata:

    format            "kv-hal-snapshot"
    format_version    "1", or that of a later version
    manifest          JSON with `layers`, and with `model`, `num_tokens`, `token_ids`, `adapter` and `salt`, each of
                      which may be null
    checksum          "sha256:" and the hexadecimal digest of the manifest's text, followed by the tensors of each layer
                      and each recurrent layer in the order below

Each of `layers` has these keys:

    total_kv_heads, tp_size, tp_rank    The shard that wrote it.
    heads                               The global numbers of the heads that it holds, ascending.
    lengths                             Each head's number of entries.
    first_position                      The position of the first token that it holds.
    dtype, head_dim, value_dim          As in `CacheSpec`.
    latent_dim                          As in `CacheSpec`. It is null except for MLA.
    scales                              null, "layer" or "token".
    k_scale, v_scale                    Numbers if `scales` is "layer", and otherwise null.
    scores                              Whether its entries have eviction scores.

Each tensor has a row for every entry, one head after another:

    layers.<i>.key          [entries, head_dim]     Always. Quantised numbers are U8, and int4 halves the width.
    layers.<i>.value        [entries, value_dim]    Except for MLA.
    layers.<i>.k_scale      [entries], F32          With "token" scales.
    layers.<i>.v_scale      [entries], F32          With "token" scales, except for MLA.
    layers.<i>.scores       [entries], F32          With `scores`.
    layers.<i>.positions    [entries], I32          With `scores`.

Later versions add the following to the manifest. A key is left out where it is not used.

Version 2:

- A layer's `scales` may be "head". `k_scale` and `v_scale` then list a number for each of `heads`.
- A layer's `fields` lists further fields. A field is an object with `name`, `dtype`, `shape`, `per` and `shards`, as in
  `hal.Field`, and has a tensor `layers.<i>.<name>`. Those for each entry come first, as `[entries, *shape]`, and then
  those for each token, as `[tokens, *shape]`.
- `states` has a list of fields for each recurrent layer, as held by the rank that the first layer names. Each has a
  tensor `states.<j>.<name>`, `[1, *shape]`.

Version 3:

- A layer's `value_dtype` is the values' format, while `dtype` is the keys'. Keys or values in a float format have no
  scale.
- If a layer's `rotate` is true, its rows are stored rotated, as docs/contract.md defines.

Version 4:

- With a layer's `tokens_per_entry`, each entry stands for so many tokens. `lengths` and `first_position` count entries.
- A layer's `dtype` or `value_dtype` may be nvfp4, mxfp4 or fp8_ds_mla. Its tensor is then U8
  `[entries, bytes of a row]`, with the groups' scales in the row, as docs/contract.md defines.
"""
