"""An event loop whose clock jumps to the next timer, so that half an hour passes at once and always in one way."""

import asyncio


class _Loop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._selector, self._now = self, 0.0

    def time(self):
        return self._now

    def select(self, timeout):
        assert timeout is not None, "every task waits, and no timer is set"
        self._now += timeout
        return []

    def _process_events(self, events):
        pass


def now():
    return asyncio.get_running_loop().time()


def run(scenario):
    """It also fails on any error that a task or a callback raised and nobody took."""
    unheard = []
    with asyncio.Runner(loop_factory=_Loop) as runner:
        runner.get_loop().set_exception_handler(lambda _, context: unheard.append(context))
        result = runner.run(scenario)
    assert not unheard, unheard
    return result
