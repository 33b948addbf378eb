"""Random programs of blocks, savepoints, writes and jobs, and what each should leave behind."""

import itertools
import random
from contextlib import suppress
from functools import partial

from django.contrib.auth.models import Group
from django.db import transaction

from .shortcuts import jobs, mark, rows


class Failure(Exception):
    pass


class Player:
    """Keeps its own account of the transactions, and asks neither Django nor piggycron."""

    def __init__(self, aliases):
        self.aliases, self.random, self.numbers = aliases, random.Random(), itertools.count()
        self.levels = {alias: [] for alias in aliases}  # what a rollback of each would undo
        self.doomed, self.undone = set(), set()
        self.jobs, self.groups = [], {alias: [] for alias in aliases}

    def play(self, depth):
        for _ in range(self.random.randint(1, 4)):
            nested = [self.block] * 3 + [self.savepoint, self.callback]
            step = self.random.choice([self.write, self.enqueue] * 2 + nested * (depth > 0))
            step(self.random.choice(self.aliases), depth - 1)

    def new_word(self, aliases):
        word = str(next(self.numbers))
        for alias in aliases:
            if self.levels[alias]:
                self.levels[alias][-1].append(word)
        return word

    def write(self, alias, depth):
        if alias not in self.doomed:
            self.groups[alias].append(word := self.new_word([alias]))
            Group.objects.using(alias).create(name=word)

    def enqueue(self, alias, depth):
        self.jobs.append(word := self.new_word(self.aliases))
        mark.enqueue(word)

    def callback(self, alias, depth):
        transaction.on_commit(partial(self.play, depth), alias)

    def block(self, alias, depth):
        savepoint = self.random.random() < 0.75
        ending = self.random.choice(["commit"] * 4 + ["raise", "set_rollback"])
        can_undo = not self.levels[alias] or (savepoint and alias not in self.doomed)
        with suppress(Failure), transaction.atomic(alias, savepoint=savepoint):
            self.levels[alias].append([])
            self.play(depth)
            if ending != "commit":
                self.doomed.add(alias)
            self.leave(alias, undo=can_undo and alias in self.doomed)
            if ending == "raise":
                raise Failure
            if ending == "set_rollback":
                transaction.set_rollback(True, alias)

    def savepoint(self, alias, depth):
        if self.levels[alias] and alias not in self.doomed:
            name = transaction.savepoint(alias)
            self.levels[alias].append([])
            self.play(depth)
            self.leave(alias, undo=(undo := self.random.random() < 0.5))
            if alias not in self.doomed:
                transaction.set_rollback(False, alias)
                end = transaction.savepoint_rollback if undo else transaction.savepoint_commit
                end(name, alias)

    def leave(self, alias, undo):
        words = self.levels[alias].pop()
        if undo:
            self.undone.update(words)
            self.doomed.discard(alias)
        elif self.levels[alias]:
            self.levels[alias][-1] += words


def check(aliases, seeds):
    player = Player(aliases)
    for seed in seeds:
        player.random.seed(seed)
        player.block(aliases[seed % len(aliases)], depth=3)
        assert sorted(jobs()) == sorted(set(player.jobs) - player.undone), f"seed {seed}"
        for alias in aliases:
            groups = Group.objects.using(alias).values_list("name", flat=True)
            assert set(groups) == set(player.groups[alias]) - player.undone, f"seed {seed}"
    assert not any(map(rows, aliases))
