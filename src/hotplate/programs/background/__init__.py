"""Building programs in another process, which only fills the disk cache.

    queue.BuildQueue        in the caller: orders what is missing, and adopts it between images
    process.HelperProcess   in the caller: a thread that passes orders and replies on
    supervisor              a small process that outlives the helper, to kill and clean up
    __main__, helper        traces copies of blocks (`portable`) and builds, at low priority

This file imports nothing, so that the supervisor starts without torch.
"""
