"""Linear layers on an x86 CPU, and the measurements that choose how they are computed."""
