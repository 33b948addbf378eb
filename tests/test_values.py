"""The size of arguments and results."""

import pytest


def test_the_size_limit_says_how_text_outside_ascii_counts(scheduler):
    task = scheduler.add(lambda text: None, name="task")
    task.schedule(kwargs={"text": "я" * 166_000})
    with pytest.raises(ValueError, match="a character outside ASCII takes 6"):
        task.schedule(kwargs={"text": "я" * 170_000})
