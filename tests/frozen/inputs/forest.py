"""A random forest for rows.csv. Stored fingerprints cover this code: do not edit it."""

from pathlib import Path

import pandas as pd
from sklearn.ensemble import RandomForestClassifier


def forest():
    frame = pd.read_csv(Path(__file__).with_name("rows.csv"))
    return RandomForestClassifier(3, max_depth=2, random_state=0).fit(frame.drop(columns="label"), frame["label"])
