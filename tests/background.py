"""Stands in for the helper process of `compile="background"`, and builds only when told to.

Orders are pickled, and built by the helper's own code.
"""

from hotplate.programs.background import helper, process
from hotplate.runtime import background


class HelperProcess(process.HelperProcess):
    is_running = False

    def start(self, max_workers):
        self.is_running, self.max_workers = True, max_workers

    def stop(self):
        self.is_running = False

    def wait(self, count=None):
        if self.is_running:
            batch = dict(list(self._unanswered.items())[:count])
            helper.build(self._destination, None, self.max_workers, batch, self._replies.append)
            for number in batch:
                del self._unanswered[number]
            self.is_running = self.has_orders


def helpers():
    return [each.process for each in background._all.values()]


def build(count=None):
    """Have the helpers that have been started answer `count` orders, or all."""
    for each in helpers():
        each.wait(count)
