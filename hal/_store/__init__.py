"""The prefix store: keyed records in a folder or on a Redis server. This is the definition of their format.

Version 2 is written. Every version must stay readable, and tests/store keeps a small store of each. All hashes are
SHA-256, and numbers are little-endian. JSON is as Python's `json.dumps` writes it, unless it is called compact.

Terms:

group
    The hash, in hexadecimal, of the JSON `[1, model, layers, states]`. A layer is
    `[total KV heads, dtype, latent_dim, fields, [k_scale, v_scale], window, chunk]`. If it uses `value_dtype` or
    `rotate`, those two follow `chunk`. `tokens_per_entry` comes last, if it is above 1. `states` lists each recurrent
    layer's fields. A field is `[name, dtype, shape]`. For a state's field with `shards`, the first item of `shape` is
    replaced by the list of `shards`, each times the TP degree.
writer
    How a client cuts up a sequence, as compact JSON:
    `{"hash_unit":16,"tp_size":1,"kinds":[{"layers":[0,1],"span":16}],"version":2}`. A record holds `span` tokens of one
    kind. Recurrent state is a kind with no layers and a span of 1.
chain
    It starts as the hash of the JSON `[adapter, salt]`. After each `hash_unit` tokens, it becomes the hash of the chain
    so far and those tokens' ids as int64.
digits
    The hash, in hexadecimal, of five things in a row. The first three are the group, the writer and the TP rank in
    decimal, each followed by a space. The last two are the chain at the record's end, and the kind's index as uint32.
name
    The first 48 digits, the model's id, the tenant, and the token at which the record ends as 8 hexadecimal digits. The
    id is the group's first 12 digits. The tenant is the first 12 of the hash of the JSON `[id, salt]`, so no salt is
    stored.
record
    It starts with the hash of the name and the rest of the record. Then come each layer's key, value, token scales and
    token fields, each as `[the rank's heads, span, ...]`. A token field has one head. A compressed layer has
    `span / tokens_per_entry` entries. If only some are filled, the rest are zero, and the record ends at the first hash
    that covers those. A state's record has each recurrent layer's fields in order.

Each client adds its writer to its group, with one more key, `model`, for `hal store` to show. A reader lists the group,
and looks for its prompt under the names that each of up to 64 writers would have given it. So the time of a lookup does
not depend on the number of records.

In version 1 a writer has neither `version` nor `model`, and a name is just the 64 digits. A pool that hits such records
writes them again in version 2. For Qwen4, `hal.hf.Engine` also reads records in which the index key of a group of
tokens lies in a token field, at the group's last token.

In a folder, all lies under `kv-hal-prefixes/`:

    records/<first two digits>/<name>           A record. Its time of modification is its last use.
    groups/<group>/<hash of the writer>.json    A writer.
    usage                                       The bytes in use, in decimal, under `flock`.
    limit                                       The limit, in decimal.

Each file or folder counts as whole blocks of 4,096 bytes, and 128 more. So does the temporary file of a killed writer,
which is dropped like an old record.

On a server:

    kv-hal:<name>     A record, as a string.
    kv-hal:<group>    The set of a group's writers.
    kv-hal:usage      A sorted set. The score of `bytes` is minus the bytes of the server's memory in use, and that of
                      `limit` is minus the limit. That of `kv-hal:<name> <size>` is a record's last use in microseconds.
"""
