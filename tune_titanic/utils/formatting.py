"""Formatting and rounding of numbers for display."""


def format_score(value: float) -> str:
    """Format `value` with four decimals, unless it is too large or too small, as a regression score may be."""
    if value == 0 or 1e-3 <= abs(value) < 1e3:
        return f"{value:.4f}"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.3g}"


def round_significant(value: float, digits: int) -> float:
    """Round `value` to `digits` significant digits."""
    return float(f"{value:.{digits}g}")
