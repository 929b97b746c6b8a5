"""Update a model daily over kuairand's last days, against training afresh, and rewrite docs/updating.md's tables.

DATA holds impressions/kuairand. Finished results in WORK are reused.
"""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pages import rewrite, table
from traffic import SETS, Contest, Result, auc, numbers

KUAIRAND = SETS["kuairand"]
_DAY, _BEIJING = 86_400_000, 8 * 3_600_000
_TRAINING = ("--trainer.threads", 1, "--wandb.mode", "disabled")


class Days(Contest):
    """Each measurement makes one model, and judges it on the day after the last one that it was given."""

    def cut(self) -> int:
        """Write each later day's events, the same without labels, and all events up to it. Count those days."""
        before, after = (pq.read_table(self.source / "events" / f"{name}.parquet") for name in ("before", "after"))
        days = np.unique((after["timestamp"].to_numpy() + _BEIJING) // _DAY, return_inverse=True)[1] + 1
        self.work.mkdir(parents=True, exist_ok=True)
        for day in range(days.max() + 1):
            own = after.filter(days == day)
            pq.write_table(own, self.work / f"day-{day}.parquet")
            pq.write_table(own.drop_columns(list(KUAIRAND.labels)), self.work / f"unlabelled-{day}.parquet")
            pq.write_table(pa.concat_tables([before, after.filter(days <= day)]), self.work / f"until-{day}.parquet")
        return int(days.max())

    def click_auc(self, model: Path, day: int, folder: Path) -> float:
        """Judge an export on one day's impressions."""
        scored = folder / "scored.parquet"
        self.quorank(folder, "rank", model, self.work / f"unlabelled-{day}.parquet", "--log", "events", "--out", scored)
        clicks = numbers(pq.read_table(self.work / f"day-{day}.parquet"), "click")
        return auc(clicks, numbers(pq.read_table(scored), "score_click"))

    def _made(self, day: int, folder: Path, preparing: Sequence[object], training: Sequence[object]) -> Result:
        seconds = {
            "prepare": self.quorank(folder, "prepare", *preparing, "--out", folder / "data"),
            "train": self.quorank(folder, "train", folder / "data", "--out", folder / "run", *training, *_TRAINING),
        }
        self.quorank(folder, "export", folder / "run", "--out", folder / "model")
        return {"seconds": seconds, "auc": self.click_auc(folder / "model", day + 1, folder)}

    def afresh(self, day: int, folder: Path) -> Result:
        """Prepare all events up to a day, and train on them from nothing."""
        events = self.work / f"until-{day}.parquet"
        words = [events if word == "events/before.parquet" else word for word in KUAIRAND.prepare.split()]
        return self._made(day, folder, words, [])

    def updated(self, day: int, folder: Path) -> Result:
        """Append one day to the data of the day before, and update that day's run."""
        events, earlier = (
            self.work / f"day-{day}.parquet",
            self.work / (f"updated-{day - 1}" if day > 1 else "afresh-0"),
        )
        return self._made(
            day, folder, [events, "--requests", events, "--append", earlier / "data"], ["--init", earlier / "run"]
        )

    def stale(self, day: int, folder: Path) -> Result:
        """Judge the first model, which was never updated."""
        return {"auc": self.click_auc(self.work / "afresh-0" / "model", day + 1, folder)}


def time_rows(afresh: list[Result], updated: list[Result]) -> Iterator[list[str]]:
    """Yield the mean seconds a day of each command, and of both together."""
    for name, steps in {"`prepare`": ["prepare"], "`train`": ["train"], "both": ["prepare", "train"]}.items():
        slow, quick = (fmean(sum(day["seconds"][step] for step in steps) for day in side) for side in (afresh, updated))
        yield [name, f"{slow:.1f}", f"{quick:.1f}", f"{quick / slow:.2f}"]


def tables(stale: list[Result], afresh: list[Result], updated: list[Result]) -> dict[str, str]:
    """Lay out the results of all days."""
    aucs = np.array([[day["auc"] for day in side] for side in (stale, afresh, updated)]).T
    rows = {f"day {day}": own for day, own in enumerate(aucs, 2)} | {"mean": aucs.mean(0)}
    cells = [[name, *(f"{value:.4f}" for value in own), f"{own[2] - own[1]:+.4f}"] for name, own in rows.items()]
    return {
        "accuracy": table(["click AUC on", "never updated", "afresh", "updated", "updated less afresh"], cells),
        "time": table(["processor seconds a day", "afresh", "updated", "ratio"], list(time_rows(afresh, updated))),
    }


def main() -> None:
    """Take the measurements that WORK lacks, and rewrite the page."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("--only-afresh", action="store_true", help="Measure that side alone, and leave the page.")
    options = parser.parse_args()
    contest = Days("kuairand", KUAIRAND, options.data.resolve(), options.work.resolve())
    days = range(1, contest.cut())
    for day in (0, *days):
        contest.record(f"afresh-{day}", partial(contest.afresh, day))
    if options.only_afresh:
        return
    for day in days:
        contest.record(f"updated-{day}", partial(contest.updated, day))
        contest.record(f"stale-{day}", partial(contest.stale, day))
    measured = tables(*(contest.results(*(f"{side}-{day}" for day in days)) for side in ("stale", "afresh", "updated")))
    print(*measured.values(), sep="\n\n")
    rewrite("updating.md", measured)


if __name__ == "__main__":
    main()
