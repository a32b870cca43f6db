"""Trains LightGBM and writes booster.txt beside this file. It needs lightgbm and scikit-learn. Then, in this folder:

    corkage --config_path config.json

The data are the Wine recognition measurements of the UCI repository (CC BY 4.0), as they ship with scikit-learn.
"""

from pathlib import Path

import lightgbm
from sklearn.datasets import load_wine

measurements, cultivars = load_wine(return_X_y=True)
classifier = lightgbm.LGBMClassifier(n_estimators=100, verbose=-1).fit(measurements, cultivars)
classifier.booster_.save_model(Path(__file__).with_name("booster.txt"))
