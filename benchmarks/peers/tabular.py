"""Peers on a wide table, printed as JSON. Runs in the peers' environment."""

import json
import sys
import time
import warnings
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

import pandas as pd


def accuracy(folder: str) -> dict[str, float]:
    """Test AUC. Each takes the best of its settings on a fifth of the training rows; the regression then refits."""
    import lightgbm
    from sklearn.compose import make_column_selector, make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_auc_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    train, test = (pd.read_parquet(Path(folder) / f"{name}.parquet") for name in ("train", "test"))
    rows = pd.concat([train.sample(frac=1, random_state=0), test], ignore_index=True)
    rows = rows.astype(dict.fromkeys(rows.select_dtypes(object), "category"))
    labels, cut = rows.pop("label"), len(train) * 4 // 5
    fit, validation, whole, held = slice(cut), slice(cut, len(train)), slice(len(train)), slice(len(train), None)

    def auc(model: object, part: slice) -> float:
        return roc_auc_score(labels[part], model.predict_proba(rows[part])[:, 1])

    def regression(strength: float, part: slice) -> object:
        columns = make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_include="category")),
            remainder=make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
        )
        return make_pipeline(columns, LogisticRegression(C=strength, max_iter=500)).fit(rows[part], labels[part])

    strength = max((0.1, 1, 3), key=lambda value: auc(regression(value, fit), validation))
    stopping = {"eval_set": [(rows[validation], labels[validation])], "callbacks": [lightgbm.early_stopping(50)]}
    trees = [
        lightgbm.LGBMClassifier(
            n_estimators=2000, learning_rate=0.05, num_leaves=leaves, colsample_bytree=share, metric="auc", n_jobs=1
        ).fit(rows[fit], labels[fit], **stopping)
        for leaves, share in product((15, 63, 127), (0.5, 1.0))
    ]
    best = max(trees, key=lambda model: auc(model, validation))
    return {"logistic regression": auc(regression(strength, whole), held), "LightGBM": auc(best, held)}


def deepctr(file: str, batch: str) -> list[float]:
    """Rows a second in each epoch of a wide and deep model, from arrays in memory."""
    import types

    import torch

    # Importing it would otherwise ask the package index for its latest version.
    sys.modules["deepctr_torch.utils"] = types.SimpleNamespace(check_version=lambda version: None)
    from deepctr_torch.inputs import SparseFeat
    from deepctr_torch.models import WDL

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    rows = pd.read_parquet(file)
    labels = rows.pop("label").to_numpy("float32")
    codes = {name: pd.factorize(rows[name])[0] for name in rows}
    fields = [SparseFeat(name, int(values.max()) + 1, 16) for name, values in codes.items()]
    model, speeds = WDL(fields, fields, dnn_hidden_units=(64, 32), dnn_dropout=0.1), []
    model.compile("adam", "binary_crossentropy")
    for _ in range(4):
        start = time.perf_counter()
        model.fit(dict(codes), labels, batch_size=int(batch), verbose=0)
        speeds.append(len(rows) / (time.perf_counter() - start))
    return speeds[1:]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with redirect_stdout(sys.stderr):
        result = {"accuracy": accuracy, "deepctr": deepctr}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(result))
