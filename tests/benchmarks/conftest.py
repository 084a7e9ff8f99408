from benching import bench  # noqa: F401
from commands import saved_ddpm, saved_pipeline  # noqa: F401
