"""Small wide tables for the tests."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from helpers import prepared

from quorank.data.requests import NUMBERS, RequestSet
from quorank.data.schema import PACKED


def table_of(folder, rows, **options):
    if isinstance(rows, pa.Table):
        rows = rows.to_pydict()
    return prepared(folder, rows, **{"label": "label"} | options)


def mixed(rows=1500, seed=0):
    rng = np.random.default_rng(seed)
    price, shop, tags = rng.lognormal(3, 1, rows).round(2), rng.integers(0, 12, rows), rng.integers(0, 6, (rows, 2))
    value = np.log(price) - 3 + (shop % 3 - 1) + (tags == 0).any(1)
    return {
        "row_id": np.arange(rows),
        "request": np.arange(rows) // 5,
        "price": [None if n % 17 == 0 else p for n, p in enumerate(price)],
        "shop": [f"Shop {n}" for n in shop],
        "tags": [f"t{a}|t{b}" for a, b in tags],
        "amount": 1000 + 50 * (value + rng.normal(0, 0.3, rows)),
        "label": (value + rng.logistic(size=rows) > 0.5).astype(int),
    }


def without(columns, *names):
    return {name: values for name, values in columns.items() if name not in names}


def as_rows(requests):
    values = requests.features["candidate"]
    return np.hstack([values[key] for key in (PACKED, NUMBERS) if key in values])


def stored_rows(data, split):
    return sorted(map(tuple, as_rows(RequestSet.from_arrow(pq.read_table(data.folder / split)))))
