"""Cuts a square around each box and shrinks it to the 8x8 pixels, from 0 to 16, that the classifier knows."""

import cv2
import numpy as np

from corkage import Tensor


class OvmsPythonModel:
    declared_inputs = {"page": ("UINT8", [1, -1, -1, 1]), "boxes": ("INT32", [-1, 4])}
    # The pipeline splits off the first axis, which leaves a batch of one for each branch.
    declared_outputs = {"crops": ("FP32", [-1, 1, 64])}

    def execute(self, inputs):
        page, boxes = map(np.asarray, inputs)
        crops = np.empty((len(boxes), 1, 64), np.float32)
        for crop, (left, top, width, height) in zip(crops, boxes, strict=True):
            margin = max(0, height - width) // 2
            square = np.pad(page[0, top : top + height, left : left + width, 0], [(0, 0), (margin, margin)])
            crop[0] = cv2.resize(square, (8, 8), interpolation=cv2.INTER_AREA).ravel() * (16 / 255)
        return [Tensor("crops", crops)]
