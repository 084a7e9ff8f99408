"""One module for each table of `hotplate bench`.

A suite's `run(harness, contenders)` yields the rows. It measures nothing itself: it hands the
harness a function, usually `measure(job)`, which runs in a worker process and yields figures.
"""
