#!/bin/sh
# An attack in the 2017 format: run.sh INPUT_DIR OUTPUT_DIR EPS
exec "${FEINT_PYTHON:-python}" noise.py "$@"
