"""The contract's numbered clauses, and the two ways in which a case ends other than by passing."""

import enum


class Clause(enum.Enum):
    """Each value is the clause's number and title in docs/contract.md."""

    SHAPE = "1.1 Shapes"
    ALLOCATE = "1.2 Allocating"
    WRAP = "1.3 Wrapping"
    OFFSETS = "1.4 Large caches"
    OWN_LAYOUT = "1.5 A layout of its own"
    PRECEDENCE = "2.1 Choosing a layout"
    SETTLED = "2.2 A layer keeps its layout"
    WRAP_LAYOUT = "2.3 The layout of wrapped tensors"
    WRITE = "3.1 Writing"
    WRITE_PADDING = "3.2 Writing padding"
    WRITE_ONLY = "3.3 Nothing else is written"
    WRITE_TWICE = "3.4 Two writes to one slot"
    READ = "4.1 Reading"
    READ_PADDING = "4.2 Reading padding"
    READ_RESULT = "4.3 What read returns"
    DEQUANTISE = "5.1 Stored numbers"
    ROUND = "5.2 Rounding"
    SATURATE = "5.3 Saturation"
    TOKEN_SCALES = "5.4 Token scales"
    VALUE_DTYPE = "5.5 Values in a format of their own"
    ROTATE = "5.6 Rotated rows"
    ROTATED_INT4 = "5.7 Token scales of rotated int4"
    FOUR_BIT_FLOATS = "5.8 Groups of four-bit floats"
    ROTATED_NVFP4 = "5.9 Scales of rotated nvfp4"
    DS_MLA = "5.10 DeepSeek's rows"
    ATTENTION = "6.1 Attention"
    GROUPS = "6.2 Query groups"
    SCALE = "6.3 Softmax scale"
    CAUSAL = "6.4 Causal mask"
    WINDOW = "6.5 Window"
    SOFTCAP = "6.6 Softcap"
    ALIBI = "6.7 ALiBi"
    SINKS = "6.8 Sinks"
    LSE = "6.9 LSE"
    EMPTY = "6.10 No keys, or no queries"
    UNUSED = "6.11 Unused slots and entries"
    RANGE = "6.12 Extreme logits"
    MLA = "6.13 MLA"
    PER_HEAD = "6.14 Per-head paging"
    SCORES = "6.15 Key scores"
    INVARIANCE = "6.16 Batch invariance"
    OUTPUT = "6.17 The output"
    CHUNK = "6.18 Chunks"
    KEY_RANGES = "6.19 Key ranges"
    MASK = "6.20 Masks"
    TOP_K = "6.21 Top-k"
    PLAN_COPY = "7.1 A plan owns its batch"
    PLAN_REUSE = "7.2 A plan runs many times"
    PLAN_UPDATE = "7.3 Updating a plan"
    INPUTS = "8.1 Inputs come back unchanged"
    FORMS = "8.2 Forms of input"
    SURVIVES = "8.3 Calls return"
    RAGGED = "8.4 Ragged tables"
    LENGTHS = "8.5 Offsets and bounds"
    PADDED = "8.6 Padded rows"
    UNCACHED = "8.7 Attention with no cache"
    REASONS = "9.1 Reasons"
    REFUSAL = "9.2 Refusals hold"
    SERVES = "9.3 A backend serves something"
    BAD_TENSOR = "10.1 Bad tensors and options"
    BAD_INDEX = "10.2 Bad indices"
    NO_HARM = "10.3 A refused call changes nothing"


class Violation(AssertionError):
    """The backend broke a clause."""

    def __init__(self, clause: Clause, what: str, expected: object, actual: object) -> None:
        super().__init__(f"clause {clause.value}: {what}\n  expected: {expected}\n  actual:   {actual}")
        self.clause, self.what, self.expected, self.actual = clause, what, str(expected), str(actual)


class Declined(Exception):
    """The backend does not claim what the case needs, and refused it as it should."""
