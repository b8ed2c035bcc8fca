"""Asking before anything is removed."""

import sys
from argparse import Namespace

from ckptkeeper.cli import output


def approved(arguments: Namespace, refusal: str = "Nothing was deleted.") -> bool:
    """Returns whether the plan that has been shown may be carried out. Only a terminal is asked."""
    if arguments.dry_run or arguments.yes:
        return not arguments.dry_run
    if arguments.json or not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        sys.stdout.flush()
        output.complain(f"{refusal} Add --yes to carry out this plan.")
        return False
    print("Go ahead? [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() in ("y", "yes"):
        return True
    output.say(refusal)
    return False


def show_plan(text: str, arguments: Namespace) -> None:
    output.say(text + (" This was a dry run." if arguments.dry_run else ""), "bold")
