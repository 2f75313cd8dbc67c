#!/bin/sh
# A book in phases, with a script as its judge. Run it in this folder:
#
#     nestguard exec --label book --tree-budget 8 -- ./write.sh
#
# Run it again after a failure or a kill, and it pays only for what is missing.
set -e

nestguard map --label outline --items chapters.csv --workspace ws --phase 1-outline --resume -- \
  -p 'Outline the chapter "{title}" in five points.' --allowedTools ""

nestguard map --label draft --items chapters.csv --workspace ws --phase 2-draft --resume \
  --attempts 2 --protect judge.sh --verify './judge.sh {title} "$NESTGUARD_ANSWER_FILE"' -- \
  -p 'Write the chapter "{title}" from ws/1-outline/{name}.md. Start with "# {title}".' \
  --allowedTools "Read"

cat ws/2-draft/*.md > book.md
