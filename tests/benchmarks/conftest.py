from benching import bench  # noqa: F401
from cli.conftest import saved_ddpm, saved_pipeline  # noqa: F401
