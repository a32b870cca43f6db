"""Streams the first primes, each as soon as it is found."""

import itertools
import math

import numpy as np

from corkage import InvalidRequest, Tensor


def is_prime(number):
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


class OvmsPythonModel:
    declared_inputs = {"count": ("INT64", [1])}
    declared_outputs = {"prime": ("INT64", [1])}

    def execute(self, inputs):
        count = np.asarray(inputs[0]).item()
        if count < 1:
            raise InvalidRequest(f"The count has to be at least 1, not {count}")
        for prime in itertools.islice(filter(is_prime, itertools.count(2)), count):
            yield [Tensor("prime", np.array([prime]))]
