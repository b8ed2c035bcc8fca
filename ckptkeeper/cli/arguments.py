"""The commands, their flags and their help."""

import argparse
import difflib
import textwrap
from collections.abc import Sequence
from typing import Any, NoReturn

_OVERVIEW = """\
examples:
  ckptkeeper inspect runs/               what is there, and what can go
  ckptkeeper prune runs/pi0 --keep-last 2 --dry-run
  ckptkeeper prune --help                more about one command

A path is a folder, or a gs:// or s3:// URL. Stock Orbax's runs work too.

exit status:
  0  done
  1  damage was found, a state does not fit, or a plan was not carried out
  2  a wrong path, flag or file; nothing was changed
  3  the storage failed, or the run is locked or in a newer format
"""


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser("ckptkeeper", description="See, check and prune JAX training checkpoints.", epilog=_OVERVIEW)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    for add in (_inspect, _prune, _pins, _record, _adopt, _copy, _export, _rm, _rewind, _verify, _preflight, _report):
        add(commands)
    commands.add_parser("run", help="run a training program with ckptkeeper in Orbax's place")  # it has its own parser
    if argv and argv[0] in commands.choices:
        return commands.choices[argv[0]].parse_command(argv[1:])
    if argv and not argv[0].startswith("-") and argv[0] != "help":
        parser.error(f"unknown command {argv[0]!r}{_nearest(argv[0], list(commands.choices))}")
    return parser.parse_args(argv if argv and argv[0] != "help" else [*argv[1:2], "--help"])


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, **options: Any) -> None:
        super().__init__(prog, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def parse_command(self, argv: Sequence[str]) -> argparse.Namespace:
        arguments, extra = self.parse_known_intermixed_args(argv)
        if extra:
            flags = [flag for action in self._actions for flag in action.option_strings]
            self.error(f"unknown argument {extra[0]!r}{_nearest(extra[0].partition('=')[0], flags)}")
        return arguments

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `{self.prog} --help`.")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        from importlib.metadata import version  # too slow an import for every start

        print("ckptkeeper", version("ckptkeeper"))
        parser.exit()


def _nearest(word: str, choices: list[str]) -> str:
    return "".join(f" (did you mean {match}?)" for match in difflib.get_close_matches(word, choices, n=1))


def _command(commands: Any, name: str, summary: str, details: str, examples: list[str], module: str = "") -> Any:
    parser = commands.add_parser(
        name,
        help=summary,
        description=textwrap.fill(f"{summary[0].upper()}{summary[1:]}. {details}", 78, break_on_hyphens=False),
        epilog="\n".join(["examples:", *(f"  ckptkeeper {name} {example}" for example in examples)]),
    )
    parser.set_defaults(command=name, module=module or name)
    if name != "report":
        parser.add_argument("--json", action="store_true", help="print one JSON document")
    return parser


def _rules(parser: Any, description: str) -> None:
    group = parser.add_argument_group("retention rules", textwrap.fill(description, 76, break_on_hyphens=False))
    group.add_argument("--keep-last", metavar="N", help="the newest N steps")
    # Repeats are collected where a user may expect them to add up, so that none is silently dropped.
    group.add_argument(
        "--keep-every", metavar="N", action="append", help="the first step at or after each multiple of N"
    )
    group.add_argument(
        "--keep-best",
        metavar="METRIC",
        action="append",
        help="the best steps: loss, psnr:max, or accuracy:max:3 for three; may be repeated",
    )
    group.add_argument("--keep-within", metavar="TIME", help="steps saved at most TIME before the newest: 6h, 1h30m")
    group.add_argument("--keep-max-bytes", metavar="SIZE", help="drop the least valuable until the rest fit: 500GB")
    group.add_argument(
        "--keep-archive-items",
        metavar="ITEMS",
        action="append",
        help="thin the steps that only every or best keeps to these items: params,assets",
    )
    group.add_argument("--config", metavar="FILE", help="take the rules, and a default path, from a TOML file")


def _show_all(parser: Any) -> None:
    parser.add_argument("--all", action="store_true", help="on a terminal, do not fold long lists of steps")


def _asks(parser: Any) -> None:
    parser.add_argument("-n", "--dry-run", action="store_true", help="show the plan, and change nothing")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask; needed when not on a terminal")


def _inspect(commands: Any) -> None:
    parser = _command(
        commands,
        "inspect",
        "show a run, a step, or every run below a folder",
        "For a run: its steps and why each is kept. For a step: its tree. For a folder: what each run takes and what "
        "a prune would free. Reads no array data, and writes nothing.",
        [
            "runs/",
            "runs/pi0 --metric eval/success",
            "runs/pi0/5000",
            "runs/pi0 latest --depth 2",
            "runs/ --metric psnr:max",
        ],
    )
    parser.add_argument("path", metavar="PATH", nargs="?", default=".", help="a run, a step or a folder (default: .)")
    parser.add_argument("step", metavar="STEP", nargs="?", help="a step of the run: a number, latest or best")
    parser.add_argument(
        "--metric", metavar="NAME", action="append", help="the metric to show, or to rank a folder's runs by"
    )
    parser.add_argument("--exact", action="store_true", help="measure every step of a long run, not a sample")
    parser.add_argument("--depth", metavar="N", help="show only N levels of a step's tree")
    _show_all(parser)


def _prune(commands: Any) -> None:
    parser = _command(
        commands,
        "prune",
        "delete the steps that no rule keeps, and leftovers",
        "Shows the plan, then asks. The newest step, pinned steps and the last one before NaN or infinity always stay. "
        "Safe while the run is training.",
        [
            "runs/pi0                        # by the stored policy",
            "runs/pi0 --keep-last 2 --keep-every 5000 --dry-run",
            "runs/pi0 --keep-last 2 --keep-best loss --store",
            "runs/ --idle-for 30d --keep-last 1 --thin-last params",
            "runs/ --aside --yes             # every run below runs/",
        ],
    )
    parser.add_argument("paths", metavar="PATH", nargs="*", help="a run, or a folder of runs")
    _asks(parser)
    parser.add_argument("--store", action="store_true", help="make the rules the run's policy from now on")
    parser.add_argument("--idle-for", metavar="TIME", help="only runs that have saved nothing for TIME: 30d")
    parser.add_argument(
        "--thin-last", metavar="ITEMS", help="thin a finished run's last step to these items; it can then not resume"
    )
    parser.add_argument("--aside", action="store_true", help="also delete the steps that a rewind or resume set aside")
    parser.add_argument(
        "-r", "--recursive", action="store_true", help="allow --yes to apply new rules to a whole folder of runs"
    )
    _show_all(parser)
    _rules(parser, "A step stays if any rule wants it. Together they replace the stored policy, for this prune only.")


def _pins(commands: Any) -> None:
    pin = _command(
        commands,
        "pin",
        "keep steps whatever the policy says",
        "A running trainer honours the pin too.",
        ['runs/pi0 5000 --note "on the robot"', "runs/pi0/5000", "runs/ best"],
    )
    pin.add_argument("-m", "--note", default="", help="why; shown by inspect")
    unpin = _command(
        commands, "unpin", "hand pinned steps back to the policy", "Deletes nothing itself.", ["runs/pi0 5000"], "pin"
    )
    for parser in (pin, unpin):
        parser.add_argument("path", metavar="PATH", help="a run, one of its steps, or a folder of runs")
        parser.add_argument("steps", metavar="STEP", nargs="*", help="a number, latest or best")


def _adopt(commands: Any) -> None:
    parser = _command(
        commands,
        "adopt",
        "take over a run that stock Orbax wrote",
        "Only a run's own steps are ever pruned, and this makes them its own. It adds one small file to each step, "
        "and deletes nothing. Orbax can still read them.",
        ["old_runs/pi0", "old_runs/pi0 --keep-last 2 --keep-every 5000", "runs/pi0 1000 2000"],
    )
    parser.add_argument("path", metavar="PATH", nargs="?", help="a run, one of its steps, or a folder of runs")
    parser.add_argument("steps", metavar="STEP", nargs="*", help="only these steps (default: all)")
    parser.add_argument("-n", "--dry-run", action="store_true", help="show what would be adopted, and change nothing")
    parser.add_argument("-r", "--recursive", action="store_true", help="allow rules for a whole folder of runs")
    _rules(parser, "These are stored as the run's policy, for the next prune or save to apply.")


def _record(commands: Any) -> None:
    parser = _command(
        commands,
        "record",
        "add metrics to a step",
        "A running trainer's best rules count them from its next save on.",
        ["runs/pi0 5000 eval/loss=0.31", "runs/pi0/5000 success=0.8 episodes=50"],
    )
    parser.add_argument("path", metavar="PATH", help="a run, or one of its steps")
    parser.usage = "ckptkeeper record PATH [STEP] NAME=VALUE ... [options]"
    parser.add_argument("words", metavar="[STEP] NAME=VALUE", nargs="+", help="a number, latest or best; the metrics")


def _copy(commands: Any) -> None:
    parser = _command(
        commands,
        "copy",
        "copy a run or steps, to or from a bucket",
        "Each step is read back and checked before it is committed. Links, pins and the policy are kept, and what is "
        "there is skipped, so it can be run again. Nothing is deleted or overwritten.",
        ["runs/pi0 gs://lab/pi0", "runs/pi0 best latest /archive/pi0", "s3://lab/pi0/5000 runs/pi0"],
    )
    parser.usage = "ckptkeeper copy SOURCE [STEP ...] DESTINATION [options]"
    parser.add_argument("path", metavar="SOURCE", help="a run, a step or a bare checkpoint")
    parser.add_argument(
        "words", metavar="[STEP] DESTINATION", nargs="+", help="only these steps; the run to copy into, new or not"
    )
    parser.add_argument("--host-budget", metavar="SIZE", help="a ceiling on the memory for buffers (default: auto)")


def _rm(commands: Any) -> None:
    parser = _command(
        commands,
        "rm",
        "delete steps, whatever the policy says",
        "Shows them, then asks. Pinned steps, and those that are not the run's own, are refused.",
        ["runs/pi0 3000 4000", "runs/pi0/3000 --yes"],
    )
    parser.add_argument("path", metavar="PATH", help="a run, or one of its steps")
    parser.add_argument("steps", metavar="STEP", nargs="*", help="a number, latest or best")
    _asks(parser)


def _rewind(commands: Any) -> None:
    parser = _command(
        commands,
        "rewind",
        "make a run resume from an earlier step",
        "Shows the later steps, asks, and then sets them aside without deleting them. The run must not be training.",
        ["runs/pi0 7000", "runs/pi0 0 --yes              # start afresh"],
    )
    parser.add_argument("path", metavar="PATH", help="a run, or one of its steps")
    parser.add_argument("step", metavar="STEP", nargs="?", help="a number or best; 0 sets every step aside")
    _asks(parser)
    _show_all(parser)


def _export(commands: Any) -> None:
    parser = _command(
        commands,
        "export",
        "write a step as safetensors, for PyTorch and Hugging Face",
        "A tensor's name is its keys joined by dots. It streams, so it takes little memory whatever the step's size.",
        [
            "runs/pi0 best model.safetensors --subtree params",
            "runs/pi0/5000 hf/model.safetensors --max-shard-size 5GB",
            "runs/pi0 out.safetensors --rename 'params/(.*)' 'model.\\1'",
        ],
    )
    parser.usage = "ckptkeeper export PATH [STEP] OUT.safetensors [options]"
    parser.add_argument("path", metavar="PATH", help="a run, a step, an item, or any file that can be loaded")
    parser.add_argument(
        "rest", metavar="[STEP] OUT", nargs="+", help="a number, latest (default) or best; then the file to write"
    )
    parser.add_argument("--subtree", metavar="PATH", help="only what is below this path: params/llm")
    parser.add_argument("--dtype", help="convert floating-point arrays: bfloat16, float16, float32")
    parser.add_argument(
        "--rename",
        metavar=("PATTERN", "NAME"),
        nargs=2,
        action="append",
        help="name the leaves whose whole path matches a regular expression; may be repeated",
    )
    parser.add_argument("--max-shard-size", metavar="SIZE", help="split it into shards with an index: 5GB")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export, once the new one is whole")


def _verify(commands: Any) -> None:
    parser = _command(
        commands,
        "verify",
        "read every byte, and check it against its checksum",
        "Names each damaged leaf. Stock Orbax's steps have no checksums, so they can only be checked for being "
        "readable. Writes nothing.",
        ["runs/pi0", "runs/pi0 latest", "runs/ --json"],
    )
    parser.add_argument("path", metavar="PATH", help="a run, a step, or a folder of runs")
    parser.add_argument("steps", metavar="STEP", nargs="*", help="only these steps: a number, latest or best")


def _preflight(commands: Any) -> None:
    parser = _command(
        commands,
        "preflight",
        "tell whether a state would save and restore here",
        "Run it inside the job's allocation, as it reads the limits of the shell that runs it. Writes nothing.",
        ["runs/pi0", "runs/pi0/5000 --to /data/pi0 --device gpu", "/data --size 52GB --memory-limit 64GiB"],
    )
    parser.add_argument("path", metavar="PATH", nargs="?", help="a run or a step; with --size, the folder to save in")
    parser.add_argument("--size", help="the size of a state that has no checkpoint yet: 52GB")
    parser.add_argument("--to", metavar="FOLDER", help="where it would be saved (default: beside the checkpoint)")
    parser.add_argument(
        "--device", choices=["cpu", "gpu", "tpu"], help="where the state lives (default: what this machine has)"
    )
    parser.add_argument("--write-speed", metavar="SIZE", help="of the storage, a second (default: as in the last save)")
    parser.add_argument("--host-budget", metavar="SIZE", help="a ceiling on extra host memory (default: auto)")
    parser.add_argument("--scratch", metavar="FOLDER", help="a folder on this node's own disk, for slow storage")
    parser.add_argument("--scratch-budget", metavar="SIZE", help="a ceiling on what is kept there (default: auto)")
    parser.add_argument("--memory-limit", metavar="SIZE", help="a cap on the job's memory, besides those detected")
    parser.add_argument("--grace", metavar="TIME", help="how long the scheduler waits after its signal")
    parser.add_argument("--config", metavar="FILE", help="take the settings, and a default path, from a TOML file")


def _report(commands: Any) -> None:
    parser = _command(
        commands,
        "report",
        "draw a run, or a folder of runs, as one HTML page",
        "It shows disk use, lost time, memory, stalls and metrics, and needs no network and no other file.",
        ["runs/pi0", "runs/ -o ~/runs.html"],
    )
    parser.add_argument("path", metavar="PATH", help="a run, or a folder of runs")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: NAME-report.html here; - is standard output")
