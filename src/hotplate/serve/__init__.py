"""The OpenAI images API over many checkpoints and LoRAs. Needs the extra `serve`.

`app` has the routes, and `admission` checks a request and hands it to a backend. `engine` is the
backend of one device, whose `worker` runs the batches that `scheduler` chooses. `server` joins them
in one process, and `ray` across a cluster, which `local_ray` can start on one machine.
"""
