from streamer.backoff import ExponentialBackoff


def test_the_delay_doubles_up_to_the_maximum_and_restarts_after_a_reset():
    backoff = ExponentialBackoff(initial_seconds=0.25, max_seconds=1.5)
    assert [backoff.get_next_delay() for _ in range(5)] == [0.25, 0.5, 1, 1.5, 1.5]
    backoff.reset()
    assert backoff.get_next_delay() == 0.25
