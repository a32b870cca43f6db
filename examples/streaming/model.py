"""Streams the primes below a limit, each as soon as it is found."""

import math

import numpy as np

from corkage import InvalidRequest, Tensor


class OvmsPythonModel:
    declared_inputs = {"limit": ("INT64", [1])}
    declared_outputs = {"prime": ("INT64", [1])}

    def execute(self, inputs):
        (limit,) = np.asarray(inputs[0])
        if limit < 3:
            raise InvalidRequest(f"There is no prime below {limit}")
        for number in range(2, limit):
            if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
                yield [Tensor("prime", np.array([number]))]
