from colibri_client.dashboard.last_minute import LastMinute, Sample


def test_it_keeps_a_minute_of_rates_and_invents_none_when_the_daemon_restarts():
    minute = LastMinute()
    for sample in [(0, 0, 0), (50, 0, 100), (52, 6, 900), (54, 6, None), (56, 6, 5000), (58, 7, 0), (62, 7, 40)]:
        minute.add(Sample(*sample))
    assert minute.rates() == [(10, 3, 400), (8, 0, 0), (6, 0, 0), (4, 0.5, 0), (0, 0, 10)]
