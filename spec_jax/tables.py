"""Tables for reports."""


def markdown_table(rows: list[dict[str, str]]) -> str:
    """Padded, so that it reads well in a terminal too."""
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
    header = [{name: name for name in widths}, {name: "-" * size for name, size in widths.items()}]
    return "\n".join(
        "| " + " | ".join(row[name].ljust(size) for name, size in widths.items()) + " |"
        for row in header + rows
    )
