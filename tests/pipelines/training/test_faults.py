from faults import run_faults


def test_a_run_killed_at_random_moments_ends_with_the_uninterrupted_weights(data, tmp_path):
    tally = run_faults(data.folder, tmp_path, kills=3, seed=0)
    assert (tally["kills"], tally["runs that ended bit-identical"]) == (3, 1)
