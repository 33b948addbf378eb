import statistics
import time


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def medians(rounds, **contenders):
    """Each contender returns a figure. They take turns, so that drift hits all of them alike."""
    results = [[contender() for contender in contenders.values()] for _ in range(rounds)]
    return dict(zip(contenders, map(statistics.median, zip(*results, strict=True)), strict=True))


def show(what, figure, *ratios):
    print(f"  {what:<54}{figure:>14}   {'; '.join(ratios)}".rstrip(), flush=True)
