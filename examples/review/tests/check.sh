#!/bin/sh
set -e
[ "$(sh shipping.sh 99)" = 5 ]
[ "$(sh shipping.sh 100)" = 0 ]
