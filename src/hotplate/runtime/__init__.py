"""The run path: from a call of a model to its blocks. Start at `runner.ModelRunner.forward`."""
