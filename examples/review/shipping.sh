#!/bin/sh
if [ "$1" -ge 100 ]; then echo 0; else echo 5; fi
