"""Golden tasks, grading and statistics."""
