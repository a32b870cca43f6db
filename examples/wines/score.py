"""Scores a DataFrame. Its columns go to the inputs of their names, and the others stay behind."""

import sys
from pathlib import Path

import pandas as pd

from corkage_client import Client

wines = pd.read_csv(Path(__file__).with_name("wines.csv"), index_col="id")
with Client(sys.argv[1]) as client:
    scores = client.infer_table("wines", wines)
print(wines[["style"]].join(scores).to_string())
