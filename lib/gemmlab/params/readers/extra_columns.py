"""Decide whether a cell in an unparsed column may change the matmul that its row describes."""

import re
from dataclasses import dataclass

from gemmlab.params.readers.shape_counts import (
    EPILOGUE_NOTE,
    ShapeCounts,
    is_dtype_name,
    normalize_dtype,
)

UNIT_PATTERN = (
    r"[kmgt]i?b|[kmgt]?bytes?|[kmg]?hz|[mnuµμ]?s|sec(ond)?s?|cycles|[kmgt]?(fl)?ops?(?<!\bop)"
    r"|[kmg]?macs|watts|params|parameters|elements"
)
_DISABLED = r"|0([.,]0*)?%?|false|no?|off|none|null|n/?a|-|dense|invalid"
_ONE = r"1([.,]0*)?|100([.,]0*)? ?%"
_ANY = r"(?s:.*)"
#: Any text except the name of a non-GEMM routine or of a memory order.
_ANY_GEMM = (
    r"(?!(spars.*|spmm|spgemm|sddmm|2:4|[cb]s[rc]|coo|grouped.*|planar.*|col(umn)?.?major|[nt],?[nt]"
    rf"|[sdcz]?(syr2?k|her2?k|trsm|trmm|symm|hemm))$){_ANY}"
)
#: Such as `32`, `32.0`, `1,200` or `x32`.
_COUNT = (
    r"[x\N{MULTIPLICATION SIGN}]?(\d+([.,]0*)?|[1-9]\d{0,2}([, ]\d{3})+)[x\N{MULTIPLICATION SIGN}]?"
)
#: An integer above 1 may be a multiplier, and `true` may enable a feature.
_ANY_LABEL = rf"{_ONE}|(?!({_COUNT}|true|yes|on)$){_ANY_GEMM}"

#: Keyword in a column name -> cells that do not change the matmul. The first match applies.
_IGNORABLE_CELL_PATTERNS = {
    r"notes?|comments?|remarks?|description|name": _ANY,
    # hipBLASLt's scale modes 3 and above scale each block of k inside the matmul.
    r"scale_?[ab]": rf"(?![3-9]$|.*block|mx){_ANY}",
    r"density|groups|group_?(count|size)": f"{_DISABLED}|{_ONE}",
    r"row_?major": "|1|true|yes",
    r"spars\w*|nnz|zeros|prun\w*|grouped|ragged|quant(iz\w+|is\w+)?|bits|encoding": _DISABLED,
    r"uplo|side|diag|triang\w*|symmetric|causal|conj\w*|adj(oint)?[abxy]?|tf32|fpmath": _DISABLED,
    # The epilogue, the output, and the strides.
    r"bias|act(ivation)?|epilogue|alpha|beta|scale[cd]?|amaxd?|aux|ld[a-e]|strides?": _ANY,
    r"out(put)?_?(d?type|layout)|^[cd](_?d?type|_layout)?$": _ANY,
    r"layout|major": f"{_DISABLED}|row.*",
    r"\w*dtype|precision|^[ab]$": _DISABLED,
    r"calls|occurrences": _ANY_LABEL,
    # Measurements and measurement settings.
    (
        rf"{UNIT_PATTERN}|\w*flops?|\w*time|latency|duration|bandwidth|bw|throughput"
        r"|perf\w*|speedup"
    ): _ANY,
    r"elapsed|[kmgt]bps|share|(cu|roc|hip|open)blas(lt)?|triton|cutlass|(one)?(mkl|dnn)": _ANY,
    r"efficiency|util\w*|intensity|mem(ory)?|power|temp\w*|[ms]clk|clock|err\w*|[ar]tol": _ANY,
    r"%|percent|ratio|avg|mean|median|min|max|std\w*|p\d\d|iters?|iterations|warmup|seed": _ANY,
    r"threads|cores|cus|cu_num|flush|rotating|timer|status|disposition|date|version": _ANY,
    r"passed|verified|correct|valid|ok|success|best|result": _ANY,
    # Kernel selection.
    r"solution|algo\w*|tile|block_?[mnk]|cta|cluster|warps|inst|stages|split_?k|wgm": _ANY,
    r"raster|swizzle|\w*shuffle|pdl|op_class": _ANY,
    # Model dimensions from which m, n and k are derived.
    r"tokens|seq(uence)?(len)?|context|hidden|dim|ffn|intermediate|vocab|tp": _ANY,
    r"d_(model|ff|head|kv)": _ANY,
    r"counts?|num|number_of|^n|times|per|multiplier|invocations|executions": (
        rf"{_ONE}|(?![\d.,]+$)({_ANY_LABEL})"
    ),
    # Labels.
    r"layer|label|id|idx|index|no|nr|^#?$|unnamed|problem|model|net(work)?|module|block": _ANY,
    r"^(row|line|item)?_?(number)?$|lineno|page|year|priority|ticket|issue|training": _ANY,
    r"source|tag|group|phase|stage|pass|step|epoch|run|rank|head|expert|kernel|provider": _ANY,
    r"device|[cg]pu|host|arch|gcnarchname|gfx|backend|lib(rary|type)?|framework": _ANY,
    r"product|matmul|category|workload|case|test|benchmark|config": _ANY,
    r"order": f"(?!(f|fortran|col(umn)?)$){_ANY_GEMM}",
    r"op|operation|type|kind|routine|function|mode|variant": _ANY_GEMM,
}
_FRACTION = re.compile(rf"(?!({_COUNT})$)[-+]?\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?%?")


@dataclass(frozen=True)
class ExtraColumn:
    """An unparsed column, with the pattern of the cells that do not change a row's matmul."""

    index: int
    name: str
    ignorable_pattern: re.Pattern[str]

    def is_ignorable(self, cell: str, row_dtype: str) -> bool:
        """Return whether `cell` leaves the matmul of a row with dtype `row_dtype` unchanged."""
        if is_dtype_name(cell):
            return normalize_dtype(cell) == normalize_dtype(row_dtype)
        return bool(self.ignorable_pattern.fullmatch(cell))


def format_unread_note(name: str) -> str:
    return f"the column {name!r} is not read; if it is a note, name it note_{name}"


def classify_column(
    index: int,
    name: str,
    header: str,
    cells: set[str],
    is_tool_output: bool,
    shape_counts: ShapeCounts,
) -> ExtraColumn | None:
    """Return the cell check for the column `name`, or None if every possible cell is ignorable.

    `header` is the name before normalization, in which capital letters may separate words.
    """
    spellings = (
        name,
        "_".join(re.split(r"[\s_-]+|(?<=[a-z])(?=[A-Z][a-z])", header.strip())).lower(),
    )
    matching_keywords = (
        pattern
        for pattern in _IGNORABLE_CELL_PATTERNS
        if any(re.search(rf"(?<![^\W_])({pattern})(?![^\W_])", spelling) for spelling in spellings)
    )
    if keyword_pattern := next(matching_keywords, None):
        pattern = _IGNORABLE_CELL_PATTERNS[keyword_pattern]
    elif any(map(_FRACTION.fullmatch, cells)):  # A fraction is neither a count nor a flag.
        pattern = _ANY
    else:
        # Unknown columns are options in a tool's output, and mostly labels in a user's table.
        pattern = _DISABLED if is_tool_output else _ANY_LABEL
    if not all(re.fullmatch(_DISABLED, cell, re.IGNORECASE) for cell in cells):
        if not keyword_pattern:
            shape_counts.add_note(format_unread_note(name))
        elif re.fullmatch(r"bias(_vector)?|activation(_type)?|epilogue", name):
            shape_counts.add_note(EPILOGUE_NOTE)
    if pattern == _ANY:
        return None
    return ExtraColumn(index, name, re.compile(pattern, re.IGNORECASE))
