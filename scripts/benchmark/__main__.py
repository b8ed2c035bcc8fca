"""Compares ckptkeeper with Orbax and with the storage's own speed. Needs Linux, and the machine to itself."""

import argparse
import importlib.metadata
import os
import secrets
import tempfile

import presenting
import transfers
from cases import CASES, ON_REQUEST

from ckptkeeper.storage import open_store


def main() -> None:
    known = [*CASES, "overheads", "latency"]
    parser = argparse.ArgumentParser(prog="benchmark", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(known)}; on request: {' '.join(ON_REQUEST)}")
    parser.add_argument("--directory", default=tempfile.gettempdir(), help="on the storage to measure, or a bucket URL")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each method, of which the median is shown")
    parser.add_argument("--chart", metavar="FILE", help="draws the first case's memory over time")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - {*known, *ON_REQUEST}:
        parser.error(f"there is no case {', '.join(sorted(unknown))}")

    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", "orbax-checkpoint", "tensorstore"))
    print(f"{os.cpu_count()} cores; {', '.join(versions)}\n", flush=True)
    store, scratch = open_store(arguments.directory), f"ckptkeeper-benchmark-{secrets.token_hex(4)}"
    try:
        for index, name in enumerate(arguments.cases or known):
            if name == "overheads":
                import overheads  # it loads JAX, which would take the GPU from the other cases' workers

                print(
                    f"### Overheads\n\n{presenting.table(['', 'Measured'], overheads.measure(store.path(scratch)))}\n"
                )
                continue
            if name == "latency":
                import latency

                print(f"### Latency\n\n{latency.measure(store.path(scratch))}\n")
                continue
            rows = transfers.measure((CASES | ON_REQUEST)[name], store.path(scratch), arguments.repeats)
            print(presenting.case_table(rows), flush=True)
            if arguments.chart and index == 0:
                presenting.chart(rows, arguments.chart)
    finally:
        store.delete_tree(scratch)


main()
