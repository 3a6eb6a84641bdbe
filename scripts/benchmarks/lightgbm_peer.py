"""The baseline of `accuracy.py --order`: a default LightGBM, fitted on the numeric columns of all training rows."""

import sys

import lightgbm
import pandas as pd


def main(train: str, test: str, target: str, task: str, output_path: str) -> None:
    table = pd.read_csv(train).select_dtypes("number")
    x = table.drop(columns=target)
    model = lightgbm.LGBMRegressor(verbose=-1).fit(x, table[target])
    pd.DataFrame({target: model.predict(pd.read_csv(test)[x.columns])}).to_csv(output_path, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
