"""Writes page.png beside this file: four handwritten digits that read 2026. Needs scikit-learn.

The digits are E. Alpaydin and C. Kaynak's (UCI, CC BY 4.0), from among those that train_digit.py holds out.
"""

from pathlib import Path

import cv2
import numpy as np
from sklearn.datasets import load_digits

images, page = load_digits().images, np.zeros((64, 208), np.uint8)
for place, index in enumerate([12, 10, 22, 16]):
    left = 16 + 48 * place
    page[16:48, left : left + 32] = np.kron(images[index] * 255 / 16, np.ones((4, 4)))
cv2.imwrite(Path(__file__).with_name("page.png"), page)
