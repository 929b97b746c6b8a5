"""Score a set's test rows with LightGBM on hand-made features. Runs in the peers' environment.

usage: python traffic.py DATA NAME OUT.parquet

OUT has `score_LABEL` for each label and `score`, which is the first label's, for each test row in order. The chosen
sizes and the features of most gain are printed.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd

DAY = 86_400
LEAVES = (7, 15, 31)
VALIDATION_SHARE = 0.15
SETTINGS = {
    "learning_rate": 0.05,
    "feature_fraction": 0.5,
    "min_data_in_leaf": 100,
    "lambda_l2": 10,
    "max_bin": 127,
    "force_col_wise": True,
    "deterministic": True,
    "num_threads": 1,
    "verbosity": -1,
}
LABELS = {
    "trivago": ["clicked"],
    "kuairand": ["click", "long_view", "like", "watch_seconds"],
    "retail": ["bought"],
    "census": ["income", "never_married"],
}


def past(
    rows: pd.DataFrame, events: pd.DataFrame, keys: list[str], sums: Sequence[str] = (), lasts: Sequence[str] = ()
) -> pd.DataFrame:
    """Summarise for each row the events that share its keys and are strictly earlier.

    The result has their `count`, the `age` of the last, the total of each of `sums`, and the last value of each of
    `lasts` as `last_COLUMN`. Every feature reads the log through this function. The events must be in order of time.
    """
    groups = events.groupby(keys)
    running = events[[*keys, "timestamp"]].assign(count=groups.cumcount() + 1, seen=events["timestamp"])
    running = running.assign(**{name: groups[name].cumsum() for name in sums})
    running = running.assign(**{f"last_{name}": events[name] for name in lasts})
    asked = rows[[*keys, "timestamp"]].sort_values("timestamp", kind="stable")
    found = pd.merge_asof(asked, running, on="timestamp", by=keys, allow_exact_matches=False).set_index(asked.index)
    found["age"] = found["timestamp"] - found["seen"]
    return found.drop(columns=[*keys, "timestamp", "seen"]).fillna(dict.fromkeys(["count", *sums], 0)).sort_index()


def trivago(rows: pd.DataFrame, events: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """Describe what the session did to each hotel, and its price and position against the list and the last hotel."""
    actions = pd.get_dummies(events["action"], dtype=float)
    events = events.join(actions).assign(step=events.groupby("user_id").cumcount() + 1)
    user = past(rows, events, ["user_id"], ["clickout"], ["action", "item_id"])
    pair = past(rows, events, ["user_id", "item_id"], list(actions), ["action", "step"])
    item = past(rows, events, ["item_id"], ["clickout"])
    pair["events_since"] = user["count"] - pair.pop("last_step")
    is_last = rows["item_id"] == user.pop("last_item_id")
    lists = rows.groupby("request_id")

    def of_last(column: str) -> pd.Series:
        return rows[column].where(is_last).groupby(rows["request_id"]).transform("max")

    own = rows[["device", "platform", "position", "price"]].assign(
        length=lists["price"].transform("size"),
        price_rank=lists["price"].rank(pct=True),
        price_over_median=rows["price"] / lists["price"].transform("median"),
        price_over_least=rows["price"] / lists["price"].transform("min"),
        price_over_last=rows["price"] / of_last("price"),
        position_after_last=rows["position"] - of_last("position"),
        recency_rank=pair["age"].groupby(rows["request_id"]).rank(),
        others_events=item["count"] - pair["count"],
        others_clickouts=item["clickout"] - pair["clickout"],
    )
    return own.join([user.add_prefix("user_"), pair.add_prefix("pair_")])


def kuairand(rows: pd.DataFrame, events: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """Give smoothed past rates of each label by several keys, the user's previous event, and the attributes."""
    labels = LABELS["kuairand"]
    items, users = (pd.read_parquet(folder / f"{name}.parquet") for name in ("items", "users"))
    items["tag"] = items.pop("categories").str[0].fillna("none").astype(str)
    rows, events = (part.merge(items, how="left", on="item_id").assign(everyone=0) for part in (rows, events))
    own = rows[["tab", "tag", "video_type", "upload_type", "seconds"]]
    attributes = rows[["user_id"]].merge(users, how="left", on="user_id").drop(columns="user_id")
    previous = past(rows, events, ["user_id"], lasts=[*labels, "tab", "seconds"]).drop(columns="count")
    parts = [attributes, previous.add_prefix("user_")]
    overall = past(rows, events, ["everyone"], labels)
    prior = overall[labels].div(overall["count"], axis=0)
    for name, keys in {
        "user": ["user_id"],
        "item": ["item_id"],
        "author": ["author_id"],
        "user_tab": ["user_id", "tab"],
        "user_tag": ["user_id", "tag"],
        "item_tab": ["item_id", "tab"],
    }.items():
        seen = past(rows, events, keys, labels)
        rates = (seen[labels] + 5 * prior).div(seen["count"] + 5, axis=0)
        parts.append(rates.add_suffix("_rate").assign(count=seen["count"]).add_prefix(f"{name}_"))
    return own.join(parts)


def retail(rows: pd.DataFrame, events: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """Describe how often and how lately the customer bought each product, and how it sold in the last week."""

    def growth(times: pd.Series) -> pd.Series:
        return 2 ** ((times - events["timestamp"].min()) / (30 * DAY))

    events = events.drop_duplicates()
    pair = past(rows, events.assign(decayed=growth(events["timestamp"])), ["user_id", "item_id"], ["decayed"])
    baskets = past(rows, events.drop_duplicates(["user_id", "timestamp"]), ["user_id"])
    sales = past(rows, events, ["item_id"])["count"]
    older_sales = past(rows.assign(timestamp=rows["timestamp"] - 7 * DAY), events, ["item_id"])["count"]
    return pd.DataFrame(
        {
            "pair_count": pair["count"],
            "pair_decayed_count": pair["decayed"] / growth(rows["timestamp"]),
            "pair_days_since": pair["age"] / DAY,
            "share_of_baskets": pair["count"] / baskets["count"],
            "baskets": baskets["count"],
            "days_since_basket": baskets["age"] / DAY,
            "sales_last_week": sales - older_sales,
        }
    )


def load(data: Path, name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training rows in order of time, and their features followed by those of the test rows."""
    folder = data / ("tables" if name == "census" else "impressions") / name
    logs = [folder / "events" / f"{part}.parquet" for part in ("before", "after")]
    files = logs if name == "kuairand" else [folder / "train.parquet", folder / "test.parquet"]
    train, test = map(pd.read_parquet, files)
    if name != "census":
        train = train.sort_values([key for key in ("timestamp", "request_id") if key in train], ignore_index=True)
    rows = pd.concat([train, test], ignore_index=True).drop(columns=LABELS[name])
    if name != "census":
        events = pd.concat(map(pd.read_parquet, logs)).sort_values("timestamp", kind="stable", ignore_index=True)
        events = events.astype({label: float for label in LABELS[name] if label in events})
        rows = {"trivago": trivago, "kuairand": kuairand, "retail": retail}[name](rows, events, folder)
    return train, rows.astype(dict.fromkeys(rows.select_dtypes(object), "category"))


def fit(train: pd.DataFrame, features: pd.DataFrame, label: str) -> lightgbm.Booster:
    """Choose the leaves and the number of trees on the last training rows, and then train on all of them."""
    target = train[label].astype(float)
    settings = SETTINGS | {"objective": "binary" if target.isin((0, 1)).all() else "regression"}
    cut = int(len(train) * (1 - VALIDATION_SHARE))
    if "timestamp" in train:  # Rows of one time, and so of one list, stay together.
        cut = int(train["timestamp"].searchsorted(train["timestamp"][cut]))
    early = lightgbm.Dataset(features[:cut], target[:cut])
    late = early.create_valid(features[cut:], target[cut:])
    trials = []
    for leaves in LEAVES:
        stopping = lightgbm.early_stopping(30, verbose=False)
        model = lightgbm.train(settings | {"num_leaves": leaves}, early, 1000, [late], callbacks=[stopping])
        (loss,) = model.best_score["valid_0"].values()
        trials.append((loss, leaves, model.best_iteration))
    _, leaves, trees = min(trials)
    return lightgbm.train(settings | {"num_leaves": leaves}, lightgbm.Dataset(features, target), trees)


def describe(model: lightgbm.Booster) -> str:
    """Name the model's size and the features with the largest shares of its gain."""
    gains = model.feature_importance("gain")
    best = ", ".join(f"{model.feature_name()[n]} {gains[n] / gains.sum():.0%}" for n in np.argsort(-gains)[:8])
    return f"{model.num_trees()} trees of {model.params['num_leaves']} leaves; {best}"


def main(data: str, name: str, out: str) -> None:
    """Train a model for each label of a set, and write the scores of its test rows."""
    train, features = load(Path(data), name)
    scores = {}
    for label in LABELS[name]:
        model = fit(train, features[: len(train)], label)
        scores[f"score_{label}"] = model.predict(features[len(train) :], num_threads=1)
        print(f"{label}: {describe(model)}", flush=True)
    pd.DataFrame({"score": scores[f"score_{LABELS[name][0]}"]} | scores).to_parquet(out)


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[2] not in LABELS:
        raise SystemExit(f"{__doc__}\nNAME is one of {', '.join(LABELS)}.")
    main(*sys.argv[1:])
