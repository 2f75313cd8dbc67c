# Runs in a copy of the folder that the trial left.
grep -q 'The moon pulls the sea, and twice a day the harbour fills.' chapter.md
