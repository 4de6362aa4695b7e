"""Prints the README's support table. Its features come from what each backend declares."""

import hal

EMULATED = "emulated and compiled; never run on its device"
# Each row is a backend, the chips that it stands for (the first is asked), and its evidence.
ROWS = (
    ("cpu", (), "by instruction set, below"),
    ("cuda", ("sm_80", "sm_90", "sm_100"), EMULATED),
    ("rocm", ("gfx90a", "gfx942", "gfx950", "gfx1100"), EMULATED),
    ("xpu", (), "emulated; never compiled for or run on its device"),
    ("iluvatar", (), "a stub, run on CPU tensors"),
    ("reference", (), "run on the CPU"),
)
CPU_PATHS = (
    ("x86-64", ("avx512_bf16", "avx512", "avx2", "portable"), "run on its device"),
    ("x86-64", ("amx",), "emulated by a software model of the tiles; never run on its device, and no speed is claimed"),
    (
        "aarch64",
        ("neon_bf16", "neon_dot", "neon", "portable"),
        "emulated by qemu; never run on its device, and no speed is claimed",
    ),
)
FEATURES = {
    "mla": "MLA",
    "per_head": "per-head paging",
    "window": "window",
    "softcap": "softcap",
    "sinks": "sinks",
    "alibi": "ALiBi",
    "lse": "LSE",
    "scores": "scores",
    "chunk": "chunks",
    "key_ranges": "key ranges",
    "mask": "masks",
    "top_k": "top-k",
    "head_indices": "top-k for each head",
    "select": "select",
    "head_scales": "head scales",
    "value_dtype": "separate value formats",
    "rotate": "rotation",
}


def table() -> str:
    lines = [["Backend", "Cache formats", "Layouts", "Features", "Evidence"], ["---"] * 5]
    every = hal.get_backend("reference").capabilities.dtypes
    for name, chips, evidence in ROWS:
        offer = hal.get_backend(name, require_device=False, arch=chips[0] if chips else None).capabilities
        formats = "all" if set(offer.dtypes) == set(every) else ", ".join(offer.dtypes)
        lacking = ", ".join(name for feature, name in FEATURES.items() if not getattr(offer, feature))
        features = f"all but {lacking}" if lacking else "all"
        lines.append([f"`{name}` {', '.join(chips)}".strip(), formats, ", ".join(offer.layouts), features, evidence])
    paths = [["Processor", "Instruction sets of `cpu`", "Evidence"], ["---"] * 3]
    paths += [[kind, ", ".join(f"`{name}`" for name in names), evidence] for kind, names, evidence in CPU_PATHS]
    rows = "\n\n".join("\n".join(f"| {' | '.join(line)} |" for line in each) for each in (lines, paths))
    return f"{rows}\n\nThe formats are {', '.join(every)}.\nThe features are {', '.join(FEATURES.values())}."


if __name__ == "__main__":
    print(table())
