"""The OpenAI images API over many checkpoints and LoRAs. Needs the extra `serve`.

`app` has the routes, whose `desk` checks a request and hands it to a backend. `engine` is that
backend for one device: its `worker` runs what `policy` chooses. `server` joins them in one process,
and `ray` across a cluster, which `local_ray` can start on one machine.
"""
