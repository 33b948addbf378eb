import asyncio
import os
import sys

from django.contrib.auth.models import User

from piggycron import current_run

from .api import note, task, until_released

calls = []


class OutOfStock(Exception):
    pass


@task
def echo(*args, **kwargs):
    calls.append(args)
    return [args, kwargs]


@task
async def count_users():
    return await User.objects.acount()


@task(takes_context=True)
def describe(context, word="none"):
    return [context.task_result.id, context.attempt, context.task_result.status, word]


@task
def fail():
    raise OutOfStock("no more\nat all")


@task
async def fail_async():
    raise ValueError("no")


@task
def leave(code):
    sys.exit(code)


@task(takes_context=True)
def flaky(context):
    if context.attempt < 3:
        raise (OutOfStock if context.attempt == 1 else KeyError)("not yet " * 3000)
    return len(context.task_result.errors)


@task
def unstorable(kind):
    calls.append(kind)
    return {"object": object(), "huge": "x" * 2_000_000}[kind]


@task
def overrun():
    until_released(current_run().checkpoint)


@task
async def overrun_async():
    await asyncio.Event().wait()


@task
async def pay():
    calls.append("paid")


@task
def slow():
    note("started", os.getpid())
    until_released()
    note("finished", User.objects.count())


@task
def patient():
    note("started", os.getpid())
    until_released(current_run().checkpoint)
