"""Small pieces of English that messages share."""


def counted(number: int, one: str, many: str = "") -> str:
    """As in "1 row" and "2,000 rows". Give `many` if a verb follows: "row is", "rows are"."""
    return f"{number:,} {one if number == 1 else many or f'{one}s'}"
