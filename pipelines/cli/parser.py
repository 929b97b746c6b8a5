"""Flags and help, made from the settings classes."""

import argparse
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel

from ...data.errors import QuorankError
from ...data.prepare.settings import PrepareSettings
from ...data.settings import RequestFormat, TextFormat
from ...data.transforms import KINDS, RECENT_RATES
from ...slurm.settings import Resources
from ..server.settings import ServerSettings
from ..settings import Cluster, Settings, checked, describe, load_settings
from ..tuning.settings import SearchSettings

M = TypeVar("M", bound=BaseModel)
_REPEATED = ("missing", "sbatch", "setup", "where", "warm_start")
"""Lists whose items may hold commas, so that each needs a flag of its own."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise QuorankError(f"{message}; see `{self.prog} --help`")


def _shown(default: Any) -> str:
    text = ",".join(default) if isinstance(default, tuple) else str(default)
    return "" if default in (None, (), {}) else f" [{text.lower() if isinstance(default, bool) else text}]"


def _listed(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _add_options(parser: argparse.ArgumentParser, model: type[BaseModel], without: Sequence[str] = ()) -> None:
    for name, default, text in describe(model):
        if name in without:
            continue
        kind: dict[str, Any] = {"metavar": "X"}
        if default is False:
            kind = {"action": "store_true"}
        elif name in _REPEATED:
            kind["action"] = "append"
        elif "tuple" in str(model.model_fields[name].annotation):
            kind = {"metavar": "A,B", "type": _listed}
        help_text = (text + _shown(None if default is False else default)).replace("%", "%%")
        parser.add_argument("--" + name.replace("_", "-"), default=argparse.SUPPRESS, help=help_text, **kind)


def _blend(text: str) -> dict[str, float]:
    pairs = [part.rpartition(":") for part in text.split(",")]
    try:
        blend = {label.strip(): float(weight) for label, _, weight in pairs}
    except ValueError:
        blend = {}
    if len(blend) < len(pairs) or "" in blend:
        raise argparse.ArgumentTypeError(f"{text!r} is not like click:1,like:5, with each label once")
    return blend


def _add_loading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--items",
        metavar="FILE",
        help="A file of items in the columns given to prepare, which brings in those that training never saw.",
    )
    parser.add_argument(
        "--text-model", metavar="NAME", help="With --items: where the text model is, if not where it was for prepare."
    )
    _add_allow_code(parser)


def _add_allow_code(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-code",
        action="store_true",
        help="Import the encoder of your own that the model names, which runs its code.",
    )


def _add_choice_of_items(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--top", type=int, default=10, metavar="K", help="Items for each row. [10]")
    for name, text in (("allow", "Offer only these items."), ("exclude", "Never offer these items.")):
        either = parser.add_mutually_exclusive_group()
        either.add_argument(f"--{name}", type=_listed, action="extend", metavar="A,B", help=text)
        either.add_argument(f"--{name}-file", metavar="FILE", help="The same, from a file of ids.")
    parser.add_argument(
        "--where", action="append", default=[], metavar="X", help="A condition on the items, such as 'price < 20'."
    )
    parser.add_argument("--attributes", metavar="FILE", help="A file of items with more or newer columns for --where.")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="A YAML file of settings. Flags override it.")
    group = parser.add_argument_group("settings")
    for name, default, text in describe(Settings):
        if name != "embedding.tables":
            help_text = (text + _shown(default)).replace("%", "%%")
            group.add_argument(f"--{name}", default=argparse.SUPPRESS, metavar="X", help=help_text)


def build_parser() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    """Build the parser of `quorank`. Also return each command's own parser, by name."""
    parser = _Parser(prog="quorank", description="Ranking models on sharded quotient-remainder embeddings.")
    parser.add_argument("--version", action="version", version=version("quorank"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, text: str, out: str | None = None, devices: bool = False, **positionals: Any
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        for positional, kind in positionals.items():
            sub.add_argument(positional, metavar=positional.upper(), type=kind)
        if out:
            sub.add_argument("--out", type=Path, required=True, metavar=out)
        if devices:
            sub.add_argument("--devices", type=int, metavar="N", help="Ranks on this node. By default its GPUs, or 1.")
        return sub

    command("demo", "Train and rank on a small synthetic log and its impressions.").add_argument(
        "--out", type=Path, metavar="DIR"
    )
    prepare = command("prepare", "Turn an interaction log, or a wide table with --label, into a data set.", "DATA")
    prepare.add_argument("log", metavar="LOG", nargs="?", help="A file, folder, glob or URI. Optional with --append.")
    _add_options(prepare, PrepareSettings)

    features = command("features", "Find features for a wide table.", "DATA2", data=Path)
    source = features.add_mutually_exclusive_group(required=True)
    source.add_argument("--budget", type=float, metavar="SECONDS", help="For the whole command.")
    source.add_argument("--list", type=Path, metavar="FILE", help="Apply this feature list, and search for nothing.")
    features.add_argument(
        "--kinds", nargs="+", choices=[*KINDS, RECENT_RATES], default=KINDS, help="By default all but the last."
    )
    features.add_argument("--seed", type=int, default=0, help="For the samples and folds. [0]")

    train = command("train", "Start or resume a run.", "RUN", devices=True, data=Path)
    train.add_argument("--stage", choices=("base", "adapter"), help="Train only this stage.")
    train.add_argument(
        "--init",
        type=Path,
        metavar="RUN",
        help="Start from this run's model, which is kept if nothing is better. On appended data, train on what is new.",
    )
    train.add_argument("--refit", type=Path, metavar="RUN", help="Repeat this run's settings and schedule.")
    train.add_argument("--profile", action="store_true", help="Write traces of ten steps into RUN/profile.")
    _add_settings(train)

    tune = command("tune", "Find the best model within a budget.", "STUDY", data=Path)
    tune.add_argument(
        "--budget", type=float, required=True, metavar="SECONDS", help="Of wall-clock time, for all of it."
    )
    tune.add_argument("--workers", type=int, metavar="N", help="Trials at once. By default one for each GPU, or 1.")
    _add_options(tune, SearchSettings)
    _add_settings(tune)

    evaluate = command("evaluate", "Compare popularity, the base model and the adapted model.", devices=True, run=Path)
    evaluate.add_argument("--requests", metavar="FILE", help="Labelled requests, in place of a held-out split.")
    evaluate.add_argument("--split", choices=("validation", "test"), default="test")
    evaluate.add_argument("--report", type=Path, metavar="FILE.html", help="By default RUN/report.html.")
    evaluate.add_argument("--json", action="store_true", help="Print every figure as JSON.")
    evaluate.add_argument(
        "--importance",
        type=int,
        metavar="N",
        help="Requests for feature importance. By default 200 to 2,000.",
    )
    _add_options(evaluate, RequestFormat)

    compare = command(
        "compare", "Judge a new run or export against an old one, on the same requests.", old=Path, new=Path
    )
    source = compare.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, metavar="DATA", help="Prepared data, usually that of NEW.")
    source.add_argument("--requests", metavar="FILE", help="Labelled requests, as `evaluate` takes them.")
    compare.add_argument("--split", choices=("validation", "test"), default="test", help="Of --data. [test]")
    compare.add_argument("--by", metavar="COLUMN", help="Also slice by this column of --requests.")
    compare.add_argument(
        "--require",
        action="append",
        default=[],
        metavar="CONDITION",
        help="Such as 'gauc.low >= -0.002'. If one fails, the exit status is 3. May be repeated.",
    )
    compare.add_argument(
        "--report", type=Path, metavar="FILE.html", help="By default RUN/comparison.html, or MODEL-comparison.html."
    )
    compare.add_argument("--json", action="store_true", help="Print every figure as JSON.")
    compare.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="Where both models score. [cpu]")
    _add_allow_code(compare)
    _add_options(compare, RequestFormat)

    export = command("export", "Write a run's best model as a self-contained folder.", "MODEL", run=Path)
    export.add_argument("--onnx", action="store_true", help="Also write it as MODEL/model.onnx.")
    export.add_argument("--index", action="store_true", help="Add an approximate search, for a large catalogue.")

    rank = command(
        "rank",
        "Rank a file of requests, or score a row for each impression or row of a table.",
        "FILE.parquet",
        devices=True,
        model=Path,
        requests=str,
    )
    _add_loading(rank)
    rank.add_argument("--no-adapter", action="store_true", help="Score with the base model alone.")
    rank.add_argument(
        "--blend",
        type=_blend,
        metavar="LABEL:WEIGHT,...",
        help="Score by this weighted sum of the labels' predictions. By default the first label decides.",
    )
    rank.add_argument("--explain", action="store_true", help="Add what moved each score most.")
    rank.add_argument("--explain-top", type=int, metavar="K", help="So many of each. It implies --explain. [5]")
    _add_options(rank, RequestFormat)

    text = "Find the best items of the whole catalogue for each request."
    recommend = command("recommend", text, "FILE.parquet", devices=True, model=Path, requests=str)
    _add_choice_of_items(recommend)
    recommend.add_argument(
        "--keep-seen",
        action=argparse.BooleanOptionalAction,
        help="Offer items that are in the history. By default only if the log had repeats.",
    )
    recommend.add_argument(
        "--adapter",
        action=argparse.BooleanOptionalAction,
        help="Let the adapter reorder. By default unless that did not help in validation.",
    )
    recommend.add_argument("--exact", action="store_true", help="Score every item, even if the model has an index.")
    _add_loading(recommend)
    _add_options(recommend, RequestFormat, without=["group"])

    similar = command("similar", "Find the items that are most like each item.", "FILE.parquet", True, model=Path)
    similar.add_argument("input", metavar="IDS", nargs="?", help="A file of item ids. By default all items.")
    _add_choice_of_items(similar)
    _add_loading(similar)
    _add_options(similar, TextFormat)

    vectors = command("vectors", "Write the vectors of all items, or of users.", "FILE.parquet", True, model=Path)
    vectors.add_argument("requests", metavar="REQUESTS", nargs="?", help="Write the user's vector for each of these.")
    _add_loading(vectors)
    _add_options(vectors, RequestFormat, without=["group"])

    serve = command("serve", "Rank and recommend over HTTP, and take in events and new exports.", model=Path)
    _add_options(serve, ServerSettings)
    _add_loading(serve)

    plan = command("plan", "Show what the tables would need on a cluster.")
    plan.add_argument("data", metavar="DATA", type=Path, nargs="?")
    _add_options(plan, Cluster)
    _add_settings(plan)

    submit = command("submit", "Queue a command on SLURM: quorank submit [options] -- train DATA --out RUN")
    submit.add_argument("--profile", type=Path, metavar="FILE", help="A YAML file of these options. [$QUORANK_PROFILE]")
    submit.add_argument("--dry-run", action="store_true", help="Check everything and print the script.")
    _add_options(submit, Resources)

    command("status", "Show where a run stands.", run=Path).add_argument("--json", action="store_true")
    selftest = command("selftest", "Check this machine or job: versions, collectives, sharding, resume.", devices=True)
    selftest.add_argument("--folder", type=Path, default=Path(), help="For temporary files that all nodes see. [.]")
    return parser, commands.choices


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse a command line, and refuse the flags that its command does not take."""
    arguments, inner = list(arguments), []
    if arguments[:1] == ["submit"] and "--" in arguments:
        arguments, inner = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    parser, commands = build_parser()
    command, rest = parser.parse_known_args(arguments)
    if command.command == "submit":
        command.inner = inner
        if rest:
            command.sbatch = [*getattr(command, "sbatch", []), *rest]
    elif command.command in ("train", "plan", "tune"):
        command.other_settings = _pairs(rest)
    elif rest:
        raise QuorankError(f"{command.command} does not take {rest[0]}{_advice(rest[0], command.command, commands)}")
    return command


def _advice(word: str, command: str, commands: Mapping[str, argparse.ArgumentParser]) -> str:
    """Name the commands that do take a flag, or else a flag that it may be a slip for."""
    flag = word.partition("=")[0].replace("_", "-")
    flags = {name: [f for action in own._actions for f in action.option_strings] for name, own in commands.items()}
    if flag not in flags[command] and (owners := [name for name in flags if flag in flags[name]]):
        return f"; it is an option of {' and '.join(owners)}"
    # The dashes that all flags share would make any two look alike.
    names = [known.lstrip("-") for known in flags[command] if known.startswith("--")]
    near = get_close_matches(name := flag.lstrip("-"), names, 1, 0.75) or [n for n in names if n.startswith(name)]
    return (
        f"; did you mean --{near[0]}?"
        if near and word[:1] == "-" and len(name) > 1
        else f"; see `quorank {command} --help`"
    )


def _pairs(words: list[str]) -> dict[str, str]:
    """Settings of single tables, and misspelt ones, which are refused later with a suggestion."""
    pairs = {}
    while words:
        name, equals, value = words.pop(0).partition("=")
        if not name.startswith("--"):
            raise QuorankError(f"{name!r} is not expected here; settings are written --section.name VALUE")
        pairs[name[2:].replace("-", "_")] = value if equals or not words else words.pop(0)
    return pairs


def training_settings(command: argparse.Namespace) -> Settings:
    """Load the settings of a command's --config file, with its flags on top."""
    flags = {name: value for name, value in vars(command).items() if name.split(".")[0] in Settings.model_fields}
    flags.pop("data")
    return load_settings(command.config, flags | command.other_settings)


def options_of(model: type[M], command: argparse.Namespace, defaults: Mapping[str, Any] | None = None) -> M:
    """Check the flags that are fields of `model`, and return them as one, on top of any `defaults`."""
    given = {name: value for name, value in vars(command).items() if name in model.model_fields}
    return checked(model, {**(defaults or {}), **given}, flags=True)
