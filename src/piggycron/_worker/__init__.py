"""Lock, claim, call, record: everything that reads or changes jobs."""
