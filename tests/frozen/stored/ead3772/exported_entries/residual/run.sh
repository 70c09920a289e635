#!/bin/sh
# Needs a Python that has feint: $FEINT_PYTHON, the one that exported this folder, or python3.
python=${FEINT_PYTHON:-python3}
command -v "$python" > /dev/null || python=python3
exec "$python" -P -m feint.tournament "$(dirname "$0")" "$@"
