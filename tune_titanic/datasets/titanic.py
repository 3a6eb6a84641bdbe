"""Kaggle's Titanic files."""

from pathlib import Path

TRAIN_PATH = Path(__file__).parent / "titanic_files" / "train.csv"
TEST_PATH = TRAIN_PATH.with_name("test.csv")
