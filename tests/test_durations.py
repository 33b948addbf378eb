import random
from datetime import timedelta

import pytest

from piggycron._model.durations import describe_duration, parse_duration, parse_rate


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("15 min", 900),
        ("15m", 900),
        ("1h30m", 5400),
        ("1H30M", 5400),
        ("1.5 Hours", 5400),
        (" 1\u00a0day\n", 86400),
        ("1 hour, 30 minutes", 5400),
        ("1 hour and 30 mins.", 5400),
        ("2 WEEKS", 1209600),
        ("Daily", 86400),
        ("hour", 3600),
        ("every 5 minutes", 300),
        ("Every day", 86400),
        ("an hour", 3600),
        ("@hourly", 3600),
        ("@every 90s", 90),
        ("PT15M", 900),
        ("P1DT2H", 93600),
        ("01:30:00", 5400),
        ("1 day, 2:00:00", 93600),
        (timedelta(milliseconds=250), 0.25),
    ],
)
def test_durations_are_read_as_people_write_them(text, seconds):
    assert parse_duration("every", text) == seconds


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (60, "no unit"),
        ("60", "no unit"),
        ("0s", "more than zero"),
        (timedelta(0), "more than zero"),
        ("-5m", "negative"),
        ("1 month", "months"),
        ("2y", "years"),
        ("P1M", "months"),
        ("@monthly", "months"),
        ("hours", "not a duration"),
        ("P", "not a duration"),
        ("5M", "minutes or months"),
        ("1:30", "hours or minutes"),
        ("1,5h", "comma"),
        ("1h30", "not a duration"),
        ("5m 5m", "each unit once"),
        ("", "not a duration"),
        (None, "not a duration"),
        ("9" * 50 + "d", "100 years"),
        ("1s" * 10_000, "100 characters"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_unclear_durations_are_refused_with_the_cause(value, cause):
    with pytest.raises(ValueError, match=f"^every=.*{cause}"):
        parse_duration("every", value)


def test_a_described_duration_reads_back_the_same():
    rng = random.Random(1)
    for _ in range(2000):
        seconds = rng.randrange(1, 10 ** rng.randrange(1, 9))
        assert parse_duration("every", describe_duration(seconds)) == seconds


def test_any_text_gives_a_positive_duration_or_a_value_error():
    rng, accepted = random.Random(2), 0
    for _ in range(5000):
        text = "".join(rng.choices("0123456789..,:- hmsdMwe\u0661\x00", k=rng.randrange(7)))
        try:
            assert parse_duration("every", text) > 0
            accepted += 1
        except ValueError as error:
            assert str(error).startswith("every=")
    assert accepted > 50


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("200/hour", (200, 3600)),
        ("200 / h", (200, 3600)),
        (" 200 Per Hour ", (200, 3600)),
        ("200 an hour", (200, 3600)),
        ("10/5 min", (10, 300)),
        ("5/s", (5, 1)),
        ("1,000/day", (1000, 86400)),
    ],
)
def test_rates_are_read_as_people_write_them(text, rate):
    assert parse_rate(text) == rate
    assert parse_rate(str(parse_rate(text))) == rate


@pytest.mark.parametrize("value", [200, "200", "0/hour", "1.5/s", "200/month", "5/M", "-1/h", "9/"])
def test_unclear_rates_are_refused_with_the_value(value):
    with pytest.raises(ValueError, match=f"^rate={value!r}"):
        parse_rate(value)
