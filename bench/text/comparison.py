"""The command line, the rounds and the table of a comparison on text."""

import argparse
from functools import partial
from itertools import count

from text.contenders import install
from turns import medians


class Comparison:
    def __init__(self, description, usual_contenders):
        parser = argparse.ArgumentParser(description=description)
        example = "such as corkage:CORKAGE=/other/checkout/.venv/bin/corkage"
        parser.add_argument("contenders", nargs="*", default=usual_contenders, help=example)
        parser.add_argument("--seconds", type=float, default=4)
        parser.add_argument("--rounds", type=int, default=5)
        args = parser.parse_args()
        self.specs, self.seconds, self._rounds = args.contenders, args.seconds, args.rounds
        install()
        print("| |", " | ".join(self.specs), "|")

    def medians(self, contenders, one_round):
        """`one_round` takes a contender, the seconds, and the round's number, which seeds the texts."""

        def measure(contender, turns):
            return one_round(contender, self.seconds, next(turns))

        measures = {name: partial(measure, each, count()) for name, each in contenders.items()}
        return medians(measures, self._rounds, warm_up_rounds=1)

    def show(self, label, cells):
        row = " | ".join(f"{cells[name]:,.1f}" if name in cells else "" for name in self.specs)
        print(f"| {label} | {row} |", flush=True)
