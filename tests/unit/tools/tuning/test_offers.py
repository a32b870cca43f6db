from corkage.tools.tuning.offers import best_of
from corkage.tools.tuning.trials import Trial


def trial(name, *loads, objection=None):
    """Each load is a rate and a latency."""
    measured = [{"requests_per_second": rate, "p50_ms": ms, "p99_ms": ms} for rate, ms in loads]
    return Trial({"name": name}, objection=objection, loads=measured)


def picks(trials, budget_ms=None):
    offers = best_of(trials, budget_ms)
    return [offer and (offer.trial.settings["name"], offer.load["requests_per_second"]) for offer in offers]


TRIALS = [
    trial("plain", (100, 10), (150, 20)),
    trial("one stream", (125, 8), (130, 15)),
    trial("batches", (100, 10), (300, 70), (400, 900)),
    trial("wrong", (999, 1), objection="other answers"),
]


def test_the_advice_stays_within_ten_times_the_best_latency_and_both_extremes_are_offered():
    assert picks(TRIALS) == [("batches", 300), ("batches", 400), ("one stream", 125)]


def test_a_budget_alone_decides():
    assert picks(TRIALS, 25) == [("plain", 150), None, None]
    assert picks(TRIALS, 1000) == [("batches", 400), None, None]


def test_a_more_elaborate_candidate_has_to_win_clearly():
    trials = [trial(rate, (rate, 1000 / rate)) for rate in (100, 103, 120, 121)]
    assert picks(trials) == [(120, 120)] * 3


def test_nothing_is_offered_if_every_trial_is_ruled_out():
    assert best_of(TRIALS[3:], None) is None
