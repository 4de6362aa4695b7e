"""Prints the README's support table. Its features come from what each backend declares."""

import hal

EMULATED = "emulated and compiled; never run on its device"
# Each row is a backend, the chips that it stands for (the first is asked), and its evidence.
ROWS = (
    ("cpu", (), "run on its device"),
    ("cuda", ("sm_80", "sm_90", "sm_100"), EMULATED),
    ("rocm", ("gfx90a", "gfx942", "gfx950", "gfx1100"), EMULATED),
    ("xpu", (), "emulated; never compiled for or run on its device"),
    ("iluvatar", (), "a stub, run on CPU tensors"),
    ("reference", (), "run on the CPU"),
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
SHORT = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def table() -> str:
    lines = [["Backend", "Cache formats", "Layouts", "Features", "Evidence"], ["---"] * 5]
    for name, chips, evidence in ROWS:
        offer = hal.get_backend(name, require_device=False, arch=chips[0] if chips else None).capabilities
        formats = ", ".join(SHORT.get(dtype, dtype.removeprefix("float8_")) for dtype in offer.dtypes)
        lacking = ", ".join(name for feature, name in FEATURES.items() if not getattr(offer, feature))
        features = f"all but {lacking}" if lacking else "all"
        lines.append([f"`{name}` {', '.join(chips)}".strip(), formats, ", ".join(offer.layouts), features, evidence])
    rows = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"{rows}\n\nThe features are: {', '.join(FEATURES.values())}."


if __name__ == "__main__":
    print(table())
