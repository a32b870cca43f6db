"""Finds each bright mark on a dark page, from left to right, as (left, top, width, height)."""

import cv2
import numpy as np

from corkage import Tensor


class OvmsPythonModel:
    # With four axes, the page may also come as a PNG or JPEG file.
    declared_inputs = {"page": ("UINT8", [1, -1, -1, 1])}
    declared_outputs = {"boxes": ("INT32", [-1, 4])}

    def initialize(self, kwargs):
        self.threshold = int(kwargs["params"]["threshold"])

    def execute(self, inputs):
        ink = np.uint8(np.asarray(inputs[0])[0] > self.threshold)
        # The first component is the background.
        boxes = cv2.connectedComponentsWithStats(ink)[2][1:, :4] if ink.any() else np.empty((0, 4), np.int32)
        return [Tensor("boxes", boxes[np.argsort(boxes[:, 0])])]
