#!/bin/sh
# judge.sh TITLE FILE. What it prints last is what the next attempt is told.
[ "$(head -n 1 "$2")" = "# $1" ] || { echo "the first line must be: # $1"; exit 1; }
[ "$(wc -w < "$2")" -ge 200 ] || { echo "a chapter needs 200 words"; exit 1; }
! grep -n TODO "$2"
