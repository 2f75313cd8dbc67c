"""One run's life: plan, admit, spawn, meter, judge, stop and sweep."""
