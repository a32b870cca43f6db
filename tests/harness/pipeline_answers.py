"""Runs in the converter's environment, and prints what the pipelines of transformers answer.

It reads a JSON list of calls, each a model, its task, an input and keyword arguments.
"""

import json
import sys
from functools import cache

import transformers

pipeline = cache(transformers.pipeline)
answers = [pipeline(task, model)(given, **options) for model, task, given, options in json.load(sys.stdin)]
print(json.dumps(answers, default=float))
