"""The AutoGluon baseline of `accuracy.py`. Requires `autogluon.tabular[lightgbm,catboost,xgboost,fastai]`."""

import sys
import tempfile
import time

import pandas as pd
from autogluon.tabular import TabularPredictor


def main(
    train: str, test: str, target: str, task: str, output_path: str, seconds: str = "60", stack_levels: str = "0"
) -> None:
    is_regression = task == "regression"
    options = {"problem_type": task, "eval_metric": "rmse"} if is_regression else {"eval_metric": "log_loss"}
    with tempfile.TemporaryDirectory() as temporary_directory:
        predictor = TabularPredictor(target, path=temporary_directory, verbosity=0, **options)
        table = pd.read_csv(train, converters={} if is_regression else {target: str})
        stacking = {"dynamic_stacking": False, "num_stack_levels": int(stack_levels)}
        predictor.fit(table, presets="best_quality", time_limit=float(seconds), **stacking)
        predict = predictor.predict if is_regression else predictor.predict_proba
        predictor.persist()
        start = time.perf_counter()
        predict(pd.read_csv(test).drop(columns=target)).to_csv(output_path, index=False)
        print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
