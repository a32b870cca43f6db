from corkage.cli.tuning.trials import Trial, best_of


def test_a_more_elaborate_candidate_has_to_win_clearly():
    trials = [Trial({"n": rate}, {"requests_per_second": rate}) for rate in (100, 103, 120, 121)]
    assert best_of([*trials, Trial({}, {"requests_per_second": 999}, "late")]).settings == {"n": 120}
