"""Prints the README's support table. Its feature columns come from what each backend declares."""

import hal

EMULATED = "emulated and compiled; never run on its device"
# Each row is a backend, the chips that it stands for (the first is asked), and its evidence.
ROWS = (
    ("cpu", (), "run on its device"),
    ("cuda", ("sm_90", "sm_100"), EMULATED),
    ("cuda", ("sm_80",), EMULATED),
    ("rocm", ("gfx942",), EMULATED),
    ("rocm", ("gfx950",), EMULATED),
    ("rocm", ("gfx90a", "gfx1100"), EMULATED),
    ("xpu", (), "emulated; never compiled for or run on its device"),
    ("iluvatar", (), "a stub, run on CPU tensors"),
    ("reference", (), "run on the CPU"),
)
FEATURES = {
    "mla": "MLA",
    "per_head": "Per head",
    "window": "Window",
    "softcap": "Softcap",
    "sinks": "Sinks",
    "alibi": "ALiBi",
    "lse": "LSE",
    "scores": "Scores",
}
SHORT = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def table() -> str:
    lines = [["Backend", "Cache formats", "Layouts", *FEATURES.values(), "Evidence"], ["---"] * (len(FEATURES) + 4)]
    for name, chips, evidence in ROWS:
        offer = hal.get_backend(name, require_device=False, arch=chips[0] if chips else None).capabilities
        formats = ", ".join(SHORT.get(dtype, dtype.removeprefix("float8_")) for dtype in offer.dtypes)
        features = ("yes" if getattr(offer, feature) else "no" for feature in FEATURES)
        lines.append([f"`{name}` {', '.join(chips)}".strip(), formats, ", ".join(offer.layouts), *features, evidence])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    print(table())
