"""Run the contests of docs/speed.md side by side, and rewrite its tables with the results.

LOGS holds the folders movielens-1m and movietweetings, as for accuracy.py. It uses a GPU if there is one.
"""

import argparse
import shutil
from pathlib import Path

import torch
from contests import embedding_bag, ranking, scale, time_to_accuracy, training
from contests.bench import Bench
from pages import rewrite, table

_RATES = ["requests a second", "Quorank", "plain", "ratio", "goal"]
_GROWTH = ["", "large", "small", "ratio", "goal"]
CONTESTS = {
    "stage-1": (training.stage_1, _RATES),
    "stage-2": (training.stage_2, _RATES),
    "pipeline": (training.pipeline, ["", "measured", "against", "ratio", "goal"]),
    "ranking": (ranking.contest, _RATES),
    "bags": (embedding_bag.contest, ["steps a second", "Quorank", "DLRM's way", "ratio", "goal"]),
    "peers": (time_to_accuracy.contest, ["GAUC and time", "Quorank", "peer", "sooner", "goal"]),
    "logs": (scale.logs, _GROWTH),
    "catalogues": (scale.catalogues, _GROWTH),
    "tables": (scale.tables, _GROWTH),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", metavar="LOGS", type=Path)
    parser.add_argument("work", metavar="WORK", type=Path, help="Keeps prepared data and the peers' curves.")
    parser.add_argument("--peers", type=Path, metavar="PYTHON", help="Of an environment with peers/requirements.txt.")
    parser.add_argument("--only", nargs="+", choices=CONTESTS, default=list(CONTESTS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.work.mkdir(parents=True, exist_ok=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    peers = options.peers and options.peers.absolute()
    bench = Bench(options.logs.resolve(), options.work.resolve(), device, peers)
    for name in options.only:
        contest, header = CONTESTS[name]
        torch.set_flush_denormal(True)
        if rows := list(contest(bench)):
            print(text := table(header, rows), end="\n\n", flush=True)
            if device.type == "cpu":  # The page's figures are a CPU's.
                rewrite("speed.md", {name: text})
        for folder in bench.work.glob("scratch-*"):
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
