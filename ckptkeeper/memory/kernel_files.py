"""The small text files of `/proc` and `/sys`. One that cannot be read is empty."""

from contextlib import suppress


def read_text(path: str) -> str:
    with suppress(OSError), open(path, "rb", buffering=0) as file:  # a text stream costs more than the read
        return file.read().decode(errors="replace").strip()
    return ""


def read_table(path: str) -> dict[str, int]:
    """Parses lines of a name and a number, as in /proc/meminfo."""
    rows = (line.split() for line in read_text(path).replace(":", " ").splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
