"""Fan-out, the workspace and the task board."""
