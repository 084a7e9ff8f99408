from commands import hotplate_command, saved_ddpm, saved_pipeline  # noqa: F401
